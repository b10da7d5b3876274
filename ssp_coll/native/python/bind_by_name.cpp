// weak_allreduce and its like as native functions. A call whose keywords are those of the name's
// last call goes straight to its FastCall, since a Python frame would cost more than half of a
// small one.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>

#include "ssp_coll/native/python/bindings.hpp"

namespace ssp {
namespace {

// The terms are the function's other keywords, in the order of its definition.
enum Argument { kX, kName, kOut, kComm, kFirstTerm, kMostArguments = 12 };
constexpr int kPositional = 2;
using Arguments = std::array<PyObject*, kMostArguments>;

PyObject* interned(const char* text) { return PyUnicode_InternFromString(text); }

// Never freed, like the function's definition.
struct Front {
  Arguments keywords{interned("x"), interned("name"), nullptr, nullptr};
  Arguments defaults{nullptr, nullptr, Py_None, Py_None};
  int terms = 0;
  PyObject* name = nullptr;
  PyObject* function = nullptr;
  // {communicator, or None for the default: {name: (the function's name, *terms, FastCall)}}
  PyObject* fast_calls = nullptr;
  std::string doc;
  PyMethodDef definition{};
};

// False for anything unusual, which is left to the Python function.
bool parse(const Front& front, Arguments& parsed, PyObject* const* args, Py_ssize_t positional,
           PyObject* keywords) {
  if (positional > kPositional) return false;
  std::copy_n(args, positional, parsed.begin());
  const Arguments& known = front.keywords;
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
nb::object find_caller(const Front& front, const Arguments& arguments) {
  const nb::object by_name =
      nb::borrow(PyDict_GetItemWithError(front.fast_calls, arguments[kComm]));
  if (!by_name) return {};
  const nb::object entry = nb::borrow(PyDict_GetItemWithError(by_name.ptr(), arguments[kName]));
  if (!entry || PyTuple_GET_SIZE(entry.ptr()) != front.terms + 2) return {};
  if (!same(front.name, PyTuple_GET_ITEM(entry.ptr(), 0))) return {};
  for (int term = 0; term < front.terms; ++term) {
    if (!same(arguments[kFirstTerm + term], PyTuple_GET_ITEM(entry.ptr(), term + 1))) return {};
  }
  return nb::borrow(PyTuple_GET_ITEM(entry.ptr(), front.terms + 1));
}

// `self` is a module, so that the function passes for a plain one. Its state points to the Front.
PyObject* call_by_name(PyObject* self, PyObject* const* args, Py_ssize_t positional,
                       PyObject* keywords) noexcept {
  const Front& front = **static_cast<Front**>(PyModule_GetState(self));
  if (Arguments parsed = front.defaults; parse(front, parsed, args, positional, keywords)) {
    if (const nb::object caller = find_caller(front, parsed)) {
      PyObject* const x_and_out[] = {parsed[kX], parsed[kOut]};
      return PyObject_Vectorcall(caller.ptr(), x_and_out, 2, nullptr);
    }
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
  }
  return call_python(
      [&] { return PyObject_Vectorcall(front.function, args, positional, keywords); });
}

nb::object by_name(nb::object function, std::string doc, nb::dict fast_calls) {
  static PyModuleDef holder_type{PyModuleDef_HEAD_INIT,
                                 "ssp_coll",
                                 nullptr,
                                 sizeof(Front*),
                                 nullptr,
                                 nullptr,
                                 nullptr,
                                 nullptr,
                                 nullptr};
  const nb::object holder = nb::steal(PyModule_Create(&holder_type));
  if (!holder) throw nb::python_error();
  Front& front = *(*static_cast<Front**>(PyModule_GetState(holder.ptr())) = new Front);
  for (const auto [key, value] : nb::dict(function.attr("__kwdefaults__"))) {
    const std::string keyword = nb::cast<std::string>(key);
    const int at = keyword == "out" ? kOut : keyword == "comm" ? kComm : kFirstTerm + front.terms++;
    front.keywords.at(at) = interned(keyword.c_str());
    front.defaults[at] = value.inc_ref().ptr();
  }
  front.name = interned(nb::str(function.attr("__name__")).c_str());
  front.function = function.inc_ref().ptr();
  front.fast_calls = fast_calls.release().ptr();
  front.doc = std::move(doc);
  front.definition = {PyUnicode_AsUTF8(front.name),
                      reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_by_name)),
                      METH_FASTCALL | METH_KEYWORDS, front.doc.c_str()};
  return nb::steal(PyCFunction_NewEx(&front.definition, holder.ptr(), nb::str("ssp_coll").ptr()));
}

}  // namespace

void bind_by_name(nb::module_& module) { module.def("by_name", &by_name); }

}  // namespace ssp
