// How the native code refuses its input.
#pragma once

#include <stdexcept>

namespace kvbus {

// Python sees this as `RefusedError`, whose text is logged. So the text must be fixed, and never quote the input.
struct Refused : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

[[noreturn]] inline void refuse(const char* why) { throw Refused(why); }

}  // namespace kvbus
