"""What every transport must do."""

from contextlib import asynccontextmanager

from harness.waiting import until_async
from kvbus import Access, bus


class Bridge:
    def greet(self, largest):
        return [b"hello 1", b"hello 2"]

    def when_open(self, greet):
        greet()

    def send_heartbeats(self, largest):
        pass

    def answer(self, request, largest, requester):
        requester.reply(request.upper())
        requester.reply(bytes(largest))


class Consumer:
    def __init__(self, models=None):
        self.models = models
        self.payloads, self.peers, self.lost = [], set(), []

    def receive(self, peer, payload):
        self.payloads.append(payload)
        self.peers.add(peer)

    def gone(self, peer):
        self.lost.append(peer)


@asynccontextmanager
async def closing(end):
    try:
        yield end
    finally:
        await end.close()


@asynccontextmanager
async def serving(address):
    async with closing(bus.serve(address, Bridge(), Access())) as end:
        async with closing(bus.follow(address, probe := Consumer(), Access())):
            await until_async(lambda: end.publish("probe", b"up") or probe.payloads)
        yield end


@asynccontextmanager
async def following(address, models=None):
    async with closing(bus.follow(address, consumer := Consumer(models), Access())) as end:
        await until_async(lambda: end.waiting_for() is None and consumer.payloads)
        consumer.greeting, consumer.payloads = [p for p in consumer.payloads if p != b"up"], []
        yield consumer


async def test_a_greeted_consumer_gets_every_payload_in_order_for_any_model_name(bus_address):
    models = ["org/Qwen2.5", "two words", "*", ">", "", "模型", "x" * 5000]
    async with (
        serving(bus_address) as bridge,
        following(bus_address) as one,
        following(bus_address) as two,
    ):
        sent = [b"%d" % number for number in range(700)]
        for number, payload in enumerate(sent):
            bridge.publish(models[number % len(models)], payload)
        await until_async(lambda: len(one.payloads) >= 700 and len(two.payloads) >= 700)
        assert one.greeting == two.greeting == [b"hello 1", b"hello 2"]
        assert one.payloads == two.payloads == sent
        assert len(one.peers) == 1


async def test_an_answer_of_the_largest_size_reaches_only_the_one_who_asked(bus_address):
    async with (
        serving(bus_address) as bridge,
        following(bus_address) as one,
        following(bus_address) as two,
    ):
        next(iter(one.peers)).ask(b"page")
        await until_async(lambda: len(one.payloads) == 2)
        bridge.publish("m", b"after")
        await until_async(lambda: two.payloads)
        assert one.payloads[:2] == [b"PAGE", bytes(bridge.largest)]
        assert two.payloads == [b"after"]
        assert len(one.peers) == 1


async def test_a_consumer_may_come_before_the_bridge(bus_address):
    async with (
        closing(bus.follow(bus_address, consumer := Consumer(), Access())),
        serving(bus_address) as bridge,
    ):
        await until_async(lambda: bridge.publish("m", b"late") or b"late" in consumer.payloads)
        assert len(consumer.peers) == 1


async def test_a_dead_bus_is_reported_and_its_peers_are_gone(bus_address, request):
    async with (
        serving(bus_address) as bridge,
        closing(bus.follow(bus_address, consumer := Consumer(), Access())) as end,
    ):
        await until_async(lambda: consumer.peers)
        if bus_address.startswith("nats"):
            request.getfixturevalue("nats").stop()
        else:
            await bridge.close()
        await until_async(lambda: consumer.lost)
        assert set(consumer.lost) == consumer.peers
        assert bus_address in end.waiting_for()


async def test_a_consumer_is_sent_only_the_models_that_it_asks_for(bus_address):
    async with serving(bus_address) as bridge, following(bus_address, frozenset({"m"})) as consumer:
        for model in ("m2", "other", "m"):
            bridge.publish(model, model.encode())
        assert await until_async(lambda: consumer.payloads) == [b"m"]
