"""A change to a NATS server's users, or to the file of a login, needs no restart of kvbus."""

import signal

import pytest

from harness.nats import NatsServer
from harness.waiting import until_async
from kvbus import Access
from kvbus.bus.nats_link import NatsConnection

pytestmark = pytest.mark.anyio


def users(password, subject):
    user = f'user: router, password: "{password}", permissions: {{subscribe: ["{subject}"]}}'
    return f"authorization {{ users: [{{{user}}}] }}"


@pytest.mark.parametrize("taken_up_by", ["reload", "restart"])
async def test_mended_permissions_and_then_a_new_password_take_effect(nats_program, tmp_path, taken_up_by):
    config, login, heard = tmp_path / "nats.conf", tmp_path / "login", []
    config.write_text(users("old", "other"))
    login.write_text("router:old")

    def change(text):
        config.write_text(text)
        if taken_up_by == "reload":
            server.process.send_signal(signal.SIGHUP)
        else:
            server.stop()
            server.start()

    def hears(payload):
        connection.send("news", payload)
        return any(message.data == payload for message in heard)

    with NatsServer(nats_program, "-c", config) as server:
        changes = []
        access = Access(nats_credentials=str(login))
        connection = NatsConnection(server.address, access, {"news": heard.append}, changes.append)
        try:
            await until_async(lambda: connection.denied and connection.connected)
            change(users("old", "news"))
            await until_async(lambda: hears(b"first") and not connection.denied)

            changes.clear()
            change(users("new", "news"))
            await until_async(lambda: False in changes)
            login.write_text("router:new")
            await until_async(lambda: hears(b"second"))
        finally:
            await connection.close()
