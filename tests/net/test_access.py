"""A wrong key, login or certificate is reported as such, and no secret reaches a log."""

import shutil

import pytest

import kvbus
from harness.nats import NatsServer
from harness.ports import free_endpoint
from harness.processes import kvbus as run_kvbus
from harness.waiting import until
from support.certificates import self_signed, server_context
from support.engines import CannedServer
from support.rig import MODEL
from support.vllm import END, A, worker

NKEY_SEED = (
    "SUACSSL3UAHUDXKFSNVUZRF5UHPMWZ6BFDTJ7M6USDXIEDNPPQYYYCU3VY"  # the example in NATS's documentation
)
NKEY_USER = "UDXU4RCSJNZOIQHZNWXHXORDPRTGNJAHAHFRGZNEEJCPQTT2M7NLCNF4"


@pytest.fixture
def certificate(tmp_path):
    return self_signed(tmp_path, "IP:127.0.0.1")


def own_inboxes(name):
    return f'permissions: {{subscribe: ["kvbus.>", "_INBOX.{name}.>"]}}'


def admitted(address, **options):
    with kvbus.connect(address, **options) as index:
        until(lambda: index.match(A + END, model=MODEL) == {"w": 16})


def refused(address, words, **options):
    with kvbus.connect(address, **options) as index:

        def reason():
            with pytest.raises(TimeoutError) as timeout:
                index.wait_ready(timeout=0.05)
            return str(timeout.value)

        until(lambda: words in reason(), reason)
        assert index.workers() == {}


def test_curve_admits_only_listed_consumers(warm_engine, processes, tmp_path, bus):
    for name in ("bridge", "listed", "stranger"):
        assert run_kvbus("keygen", tmp_path / name).returncode == 0
    assert "exists" in run_kvbus("keygen", tmp_path / "bridge").stderr
    assert (tmp_path / "bridge.key_secret").stat().st_mode & 0o077 == 0
    (allowed := tmp_path / "allowed").mkdir()
    shutil.copy(tmp_path / "listed.key", allowed)

    def keys(own, bridge="bridge"):
        return kvbus.Access(curve_key=f"{tmp_path}/{own}.key_secret", curve_bridge=f"{tmp_path}/{bridge}.key")

    table = {"curve_key": f"{tmp_path}/bridge.key_secret", "curve_consumers": str(allowed)}
    bridge = processes.bridge(bus, worker(warm_engine, replay=True), access=table)
    admitted(bus, access=keys("listed"))
    refused(bus, "wants CURVE keys")
    refused(bus, "refuses the CURVE keys", access=keys("listed", bridge="stranger"))
    refused(bus, "refuses the CURVE keys", access=keys("stranger"))
    bridge.wait_for_log("its key is not in `curve_consumers`")
    shutil.copy(tmp_path / "stranger.key", allowed)
    admitted(bus, access=keys("stranger"))
    bridge.terminate()
    assert bridge.wait(30) == 0


@pytest.mark.parametrize(
    ("authorization", "login"),
    [
        (
            f'users: [{{user: "me.é *", password: "hunter2", {own_inboxes("me%2E%C3%A9%20%2A")}}}]',
            "\ufeffme.é *:hunter2\r\n",
        ),
        ('token: "hunter2"', "hunter2\n"),
        (f"users: [{{nkey: {NKEY_USER}, {own_inboxes(NKEY_USER)}}}]", NKEY_SEED),
    ],
    ids=["password", "token", "nkey"],
)
def test_each_kind_of_nats_login_is_admitted(
    nats_program, warm_engine, processes, tmp_path, authorization, login
):
    (tmp_path / "nats.conf").write_text(f"authorization {{ {authorization} }}")
    (tmp_path / "login").write_text(login)
    with NatsServer(nats_program, "-c", tmp_path / "nats.conf") as nats:
        processes.bridge(
            nats.address, worker(warm_engine, replay=True), access={"nats_credentials": f"{tmp_path}/login"}
        )
        admitted(nats.address, access=kvbus.Access(nats_credentials=f"{tmp_path}/login"))
        refused(nats.address, "it refuses the login")
        wrong = processes.bridge(nats.address.replace("//", "//me:swordfish@"), worker(warm_engine))
        wrong.wait_for_log("it refuses the login")
        assert "swordfish" not in wrong.log


def test_nats_over_tls_with_client_certificates(nats_program, warm_engine, processes, certificate):
    cert, key = certificate
    with NatsServer(
        nats_program, "--tlsverify", "--tlscert", cert, "--tlskey", key, "--tlscacert", cert
    ) as nats:
        files = {"ca_file": cert, "cert_file": cert, "key_file": key}
        processes.bridge(nats.address, worker(warm_engine, replay=True), access=files)
        admitted(nats.address, access=kvbus.Access(**files))
        refused(nats.address, "check `ca_file`")


def test_an_engine_behind_tls_and_an_api_key(warm_engine, processes, tmp_path, certificate):
    tls = server_context(*certificate)
    (tmp_path / "api-key").write_text("hunter2\n")
    (tmp_path / "secret").write_text("pepper\n")
    with CannedServer({"/v1/models": {"data": [{"id": MODEL}]}}, api_key="hunter2", tls=tls) as server:
        table, bus = worker(warm_engine, replay=True, url=server.url, model=None), free_endpoint()
        processes.bridge(free_endpoint(), table).wait_for_log("give its CA as `ca_file`")
        table["ca_file"] = certificate[0]
        wrong = processes.bridge(free_endpoint(), table, env={"KVBUS_API_KEY": "swordfish"})
        wrong.wait_for_log("refuses the API key")
        right = processes.bridge(
            bus, table | {"api_key_file": f"{tmp_path}/api-key"}, secret_file=f"{tmp_path}/secret"
        )
        admitted(bus, secret="pepper")
        assert not any(secret in wrong.log + right.log for secret in ("swordfish", "hunter2", "pepper"))


@pytest.mark.parametrize("in_config", [True, False])
def test_a_rotated_api_key_is_taken_up(warm_engine, processes, tmp_path, in_config):
    (path := tmp_path / "api-key").write_text("old\n")
    with CannedServer({"/v1/models": {"data": [{"id": MODEL}]}}, api_key="new") as server:
        table = worker(warm_engine, url=server.url, model=None, api_key_file=str(path) if in_config else None)
        env = {} if in_config else {"KVBUS_API_KEY_FILE": str(path)}
        bridge = processes.bridge(free_endpoint(), table, env=env)
        bridge.wait_for_log("refuses the API key")
        path.write_bytes("\ufeffnew\r\n".encode())
        bridge.wait_for_log("w: live")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"ca_file": __file__}, "`ca_file`: cannot read"),
        ({"nats_credentials": "missing"}, "No such file"),
        ({"curve_key": __file__}, "go together"),
        ({"curve_key": __file__, "curve_bridge": __file__}, "a key from `kvbus keygen`"),
    ],
)
def test_a_bad_file_is_refused_at_once(keys, words):
    with pytest.raises(kvbus.KvbusError, match=words):
        kvbus.connect(access=kvbus.Access(**keys))


@pytest.mark.parametrize("address", ["nats://me:hun/ter2@a:1", "me:hunter2@a:1", "tcp://me:h@unter2@a:1"])
def test_a_refused_address_does_not_show_its_password(address):
    with pytest.raises(ValueError, match="write it like") as refusal:
        kvbus.connect(address)
    assert "ter2" not in str(refusal.value)
