"""`kvbus router`, `kvbus picker` and `kvbus.Router`. Start reading at `director.Director.route`.

A front end (`proxy`, `picker`, `api` or `library`) makes a `context.RequestContext`. The director takes it through
the `stages`, and returns a `lease`. What became of the request goes to the `observers` as a `record`.
"""
