// Tells an atexit handler of the SystemExit that ends the interpreter, where ssp-run did not start
// the rank and so could not catch it.
//
// Python offers no way to learn of it. C's on_exit does, but too late: by then mpi4py is blocked in
// MPI_Finalize. So this watches for the interpreter itself reading SystemExit.code, which it does
// with no Python frame running, just before it finalizes.
#include <utility>

#include "ssp_coll/native/python/bindings.hpp"

namespace ssp {
namespace {

PyObject* final_code = nullptr;

PyObject*& code_of(PyObject* self) { return reinterpret_cast<PySystemExitObject*>(self)->code; }

PyObject* get_code(PyObject* self, void*) {
  PyObject* code = code_of(self) ? code_of(self) : Py_None;
  if (!PyEval_GetFrame()) Py_XSETREF(final_code, Py_NewRef(code));
  return Py_NewRef(code);
}

int set_code(PyObject* self, PyObject* code, void*) {
  Py_XSETREF(code_of(self), Py_XNewRef(code));
  return 0;
}

// A descriptor, so that subclasses have it too.
void watch_code() {
  static PyGetSetDef code{"code", get_code, set_code, "exception code", nullptr};
  auto* type = reinterpret_cast<PyTypeObject*>(PyExc_SystemExit);
#if PY_VERSION_HEX < 0x030C0000
  const nb::object attributes = nb::borrow(type->tp_dict);
#else
  const nb::object attributes = nb::steal(PyType_GetDict(type));
#endif
  attributes["code"] = nb::steal(PyDescr_NewGetSet(type, &code));
  PyType_Modified(type);
}

#if PY_VERSION_HEX < 0x030C0000
// Before 3.12, sys.exit raises a bare status and no SystemExit object is ever made. Changing the
// function itself also covers a `from sys import exit` that came first.
PyObject* raise_system_exit(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count > 1) return PyErr_Format(PyExc_TypeError, "exit expected at most 1 argument");
  PyErr_SetObject(PyExc_SystemExit, count ? args[0] : Py_None);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  PyErr_Restore(type, value, traceback);
  return nullptr;
}

void make_sys_exit_raise_objects() {
  PyObject* exit = PySys_GetObject("exit");
  if (!exit || !PyCFunction_Check(exit) || PyCFunction_GET_FLAGS(exit) != METH_FASTCALL) return;
  PyMethodDef*& method = reinterpret_cast<PyCFunctionObject*>(exit)->m_ml;
  static PyMethodDef replacement = *method;
  replacement.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(&raise_system_exit));
  method = &replacement;
}
#else
void make_sys_exit_raise_objects() {}
#endif

}  // namespace

void bind_exit_status(nb::module_& module) {
  module.def("watch_system_exit", [] {
    static bool watching = false;
    if (std::exchange(watching, true)) return;
    watch_code();
    make_sys_exit_raise_objects();
  });
  module.def("final_system_exit", [] {
    return final_code ? nb::handle(PyExc_SystemExit)(nb::handle(final_code)) : nb::none();
  });
}

}  // namespace ssp
