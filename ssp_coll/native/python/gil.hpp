// Letting go of the GIL, and calling Python, in a way that is safe while the interpreter exits.
//
// Before 3.14, Python ends a daemon thread that then asks for the GIL, by unwinding its stack.
// That aborts the process at the first noexcept frame, so such a thread sleeps for good instead.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace ssp {

// `call` is one call into Python's C API, which throws nothing else.
template <class Call>
auto call_python(const Call& call) noexcept {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    call_python([&] { PyEval_RestoreThread(thread_); });
  }
  WithoutGil(const WithoutGil&) = delete;

 private:
  PyThreadState* const thread_;
};

}  // namespace ssp
