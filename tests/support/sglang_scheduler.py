"""Stand-ins for the parts of SGLang 1.0.1 that the tap's socket depends on, with a naive cache as the truth."""

import sys
from types import SimpleNamespace

from kvbus_sglang.tap.serving.hooks import Hooks
from support.sglang import hashes

_COMPONENTS = "sglang.srt.managers.scheduler_components"


class Queue:
    """The Rust tree's queue of tuples."""

    def __init__(self):
        self.events = []

    def take_events(self):
        events, self.events = self.events, []
        return events


class Cache:
    """A set of pages, each as its `extra_key`, its salt and the tokens up to its end."""

    _tree_core_backend = "rust"
    components = ("full",)
    cache_controller = linker = None

    def __init__(self, params):
        self.queue = Queue()
        self.pages = {}  # to the hash, which leaves out the key as SGLang's does
        self._params = params
        recorder = SimpleNamespace(_binding=self.queue)
        self.tree_core = SimpleNamespace(page_size=params.page_size, is_eagle=False, kv_events=recorder)

    def take_events(self):
        return self.tree_core.kv_events._binding.take_events()

    def match(self, tokens, key=None, salt=None):
        ends = range(self._params.page_size, len(tokens), self._params.page_size)
        return max((end for end in ends if (key, salt, *tokens[:end]) in self.pages), default=0)

    def insert(self, tokens, key=None, salt=None):
        size = self._params.page_size
        chain = hashes(tokens, size, salt)
        known = self.match([*tokens, 0], key, salt) // size
        self.pages |= {(key, salt, *tokens[: size * number]): page for number, page in enumerate(chain, 1)}
        if new := chain[known:]:
            parent = chain[known - 1] if known else None
            stored = tokens[known * size : len(chain) * size]
            self._record("block_stored", new, parent, stored, size, "GPU", salt, None, key, None, False)

    def evict(self, page):
        """Its descendants go too."""
        gone = [each for each in self.pages if each[: len(page)] == page]
        self._record("block_removed", [self.pages.pop(each) for each in gone], "GPU", page[0])

    def reset(self):
        self.pages.clear()
        self._record("all_blocks_cleared")

    def _record(self, *event):
        if self._params.enable_kv_cache_events:
            self.queue.events.append(event)


class Engine:
    """One rank, in a process where the plugin is installed. `settings` are SGLang's flags."""

    def __init__(self, monkeypatch, *, page=4, own_events=False, rank=0, is_known=True, **settings):
        self.own_events = []
        self.adapters = {}
        engine = self

        class Scheduler:
            tp_worker = SimpleNamespace(
                model_runner=SimpleNamespace(lora_manager=SimpleNamespace(lora_refs=engine.adapters))
            )

            def init_kv_events_publisher(self):
                pass

            def process_batch_result(self):
                pass

            def _run_lora_update(self, update):
                update()

        class Publisher:
            def publish_kv_events(self):
                if own_events:
                    engine.own_events += engine.cache.take_events()

        class Controller:
            def _add_topology(self, state):
                state["world_size"] = 1

        modules = {
            "sglang.srt.mem_cache.registry": {
                "create_unified_radix_cache": lambda context: Cache(context.params)
            },
            "sglang.srt.managers.scheduler": {"Scheduler": Scheduler},
            f"{_COMPONENTS}.kv_events_publisher": {"SchedulerKvEventsPublisher": Publisher},
            f"{_COMPONENTS}.internal_state": {"SchedulerInternalStateController": Controller},
            "sglang.srt.disaggregation.kv_events": {
                "is_kv_publisher_rank": bool,
                "select_kv_publisher_dp_rank": lambda *_: rank,
            },
            "sglang.srt.runtime_context": {
                "get_context": lambda: SimpleNamespace(resolved_server_args_dict=lambda: settings),
                "get_parallel": lambda: SimpleNamespace(attn_dp_size=1, attn_dp_rank=0, dp_rank=rank),
            },
            "sglang.srt.utils.network": {"get_local_ip_auto": lambda: "node-2"},
        }
        for name, contents in modules.items():
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(**contents))
        self._hooks = Hooks("1.0.1" if is_known else "7.0.0", is_known=is_known)

        params = SimpleNamespace(page_size=page, enable_kv_cache_events=own_events)
        context = SimpleNamespace(params=params, is_hybrid_swa=False, is_hybrid_ssm=False)
        self.cache = sys.modules["sglang.srt.mem_cache.registry"].create_unified_radix_cache(context)
        self._scheduler = Scheduler()
        self._scheduler.init_kv_events_publisher()
        self.step = self._scheduler.process_batch_result
        self.idle = Publisher().publish_kv_events
        self._controller = Controller()

    def internal_state(self):
        state = {}
        self._controller._add_topology(state)
        return state

    def listed(self):
        return self.internal_state()["kvbus_tap"]["ranks"][0]

    def load_adapter(self, name, number):
        self._scheduler._run_lora_update(
            lambda: self.adapters.update({number: SimpleNamespace(lora_name=name)})
        )

    def unload_adapter(self, number):
        self._scheduler._run_lora_update(lambda: self.adapters.pop(number))

    def close(self):
        if self._hooks._tap:
            self._hooks._tap.switch_off(SystemExit())
