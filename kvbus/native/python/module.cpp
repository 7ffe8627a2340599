// kvbus.native._native. Its types are documented in kvbus/native/_native.pyi.
#include "python/convert.hpp"
#include "refuse.hpp"

NB_MODULE(_native, module) {
    nb::set_leak_warnings(false);  // an index that is left open at exit is no fault
    nb::exception<kvbus::Refused>(module, "RefusedError", PyExc_ValueError);
    kvbus::bind_hash(module);
    kvbus::bind_ledger(module);
    kvbus::bind_index(module);
    kvbus::bind_history(module);
}
