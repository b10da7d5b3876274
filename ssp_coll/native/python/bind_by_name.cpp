// weak_allreduce as a native function. A call whose keywords are those of the name's last call goes
// straight to its FastCall, since a Python frame would cost more than half of a small allreduce.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>

#include "ssp_coll/native/python/bindings.hpp"

namespace ssp {
namespace {

// The four from kStaleness on are in the order of an entry of Names.fast_calls.
enum Argument { kX, kName, kOut, kComm, kStaleness, kOp, kDelivery, kAlgorithm, kArguments };
constexpr int kPositional = 2;
constexpr int kTerms = kArguments - kStaleness;
using Arguments = std::array<PyObject*, kArguments>;

PyObject* interned(const char* text) { return PyUnicode_InternFromString(text); }

// Never freed, like the function's definition.
struct Constants {
  Arguments keywords{interned("x"),        interned("name"),      interned("out"),
                     interned("comm"),     interned("staleness"), interned("op"),
                     interned("delivery"), interned("algorithm")};
  Arguments defaults{};
  PyObject* function = nullptr;
  PyObject* fast_calls = nullptr;  // {communicator, or None for the default: {name: entry}}
  std::string doc;
  PyMethodDef definition{};
} * constants;

// False for anything unusual, which is left to the Python function.
bool parse(Arguments& parsed, PyObject* const* args, Py_ssize_t positional, PyObject* keywords) {
  if (positional > kPositional) return false;
  std::copy_n(args, positional, parsed.begin());
  const Arguments& known = constants->keywords;
  for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index) {
    const auto found =
        std::find(known.begin() + positional, known.end(), PyTuple_GET_ITEM(keywords, index));
    if (found == known.end()) return false;
    parsed[found - known.begin()] = args[positional + index];
  }
  return parsed[kX] && parsed[kName];
}

bool same(PyObject* a, PyObject* b) {
  return a == b || (Py_TYPE(a) == Py_TYPE(b) && PyObject_RichCompareBool(a, b, Py_EQ) == 1);
}

// No object if there is none, perhaps with an exception set.
nb::object find_caller(const Arguments& arguments) {
  const nb::object by_name =
      nb::borrow(PyDict_GetItemWithError(constants->fast_calls, arguments[kComm]));
  if (!by_name) return {};
  const nb::object entry = nb::borrow(PyDict_GetItemWithError(by_name.ptr(), arguments[kName]));
  if (!entry) return {};
  for (int term = 0; term < kTerms; ++term) {
    if (!same(arguments[kStaleness + term], PyTuple_GET_ITEM(entry.ptr(), term))) return {};
  }
  return nb::borrow(PyTuple_GET_ITEM(entry.ptr(), kTerms));
}

PyObject* call_by_name(PyObject*, PyObject* const* args, Py_ssize_t positional,
                       PyObject* keywords) noexcept {
  if (Arguments parsed = constants->defaults; parse(parsed, args, positional, keywords)) {
    if (const nb::object caller = find_caller(parsed)) {
      PyObject* const x_and_out[] = {parsed[kX], parsed[kOut]};
      return PyObject_Vectorcall(caller.ptr(), x_and_out, 2, nullptr);
    }
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
  }
  return call_python(
      [&] { return PyObject_Vectorcall(constants->function, args, positional, keywords); });
}

nb::object by_name(nb::object function, std::string doc, nb::dict fast_calls) {
  constants = new Constants;
  const nb::dict defaults = function.attr("__kwdefaults__");
  for (int argument = kPositional; argument < kArguments; ++argument) {
    nb::object value = defaults[constants->keywords[argument]];
    constants->defaults[argument] = value.release().ptr();
  }
  constants->function = function.inc_ref().ptr();
  constants->fast_calls = fast_calls.release().ptr();
  constants->doc = std::move(doc);
  constants->definition = {"weak_allreduce",
                           reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_by_name)),
                           METH_FASTCALL | METH_KEYWORDS, constants->doc.c_str()};
  return nb::steal(PyCFunction_NewEx(&constants->definition, nullptr, nb::str("ssp_coll").ptr()));
}

}  // namespace

void bind_by_name(nb::module_& module) { module.def("by_name", &by_name); }

}  // namespace ssp
