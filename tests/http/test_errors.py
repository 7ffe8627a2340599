from kvbus.http.errors import NotFound, RequestError


def test_a_new_kind_of_error_has_the_status_of_its_base_class():
    assert [type("New", (base,), {})().status for base in (NotFound, RequestError)] == [404, 500]
