"""The rules that hold whichever way a request comes in: its routes, its headers and the form of an error."""
