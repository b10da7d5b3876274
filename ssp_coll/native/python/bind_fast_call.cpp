// The base of FastCall. It is written against Python's own API to be called without a tuple of
// arguments, which would add a tenth to a small allreduce.
#include "ssp_coll/native/python/bindings.hpp"

namespace ssp {
namespace {

struct FastCall {
  PyObject base;
  vectorcallfunc entry;
  PyObject* owner;  // of `handle`
  ChannelHandle* handle;
};

FastCall& as_fast_call(PyObject* self) { return *reinterpret_cast<FastCall*>(self); }

bool is_text(PyObject* keyword, const char* text) {
  return PyUnicode_CompareWithASCIIString(keyword, text) == 0;
}

PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count,
               PyObject* keywords) noexcept {
  // Before 3.12, Python does not withdraw the flag from a class whose __call__ is replaced.
  PyTypeObject* type = Py_TYPE(self);
  if (type->tp_call != PyVectorcall_Call && (type->tp_flags & Py_TPFLAGS_HAVE_VECTORCALL)) {
    type->tp_flags &= ~Py_TPFLAGS_HAVE_VECTORCALL;
    return PyObject_Vectorcall(self, args, flagged_count, keywords);
  }
  const Py_ssize_t positional = PyVectorcall_NARGS(flagged_count);
  PyObject* x = positional > 0 ? args[0] : nullptr;
  PyObject* out = positional > 1 ? args[1] : nullptr;
  for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index) {
    static PyObject* const usual = PyUnicode_InternFromString("out");
    PyObject* keyword = PyTuple_GET_ITEM(keywords, index);
    const bool is_out = keyword == usual || is_text(keyword, "out");
    PyObject*& argument = is_out ? out : x;
    if (argument || !(is_out || is_text(keyword, "x"))) {
      return PyErr_Format(PyExc_TypeError, "a call takes x and out, once each, but got %R too",
                          keyword);
    }
    argument = args[positional + index];
  }
  if (!x || positional > 2) {
    return PyErr_Format(PyExc_TypeError, "a call takes x, and optionally out");
  }
  return call_allreduce(as_fast_call(self).handle, self, x, out ? out : Py_None);
}

PyObject* create(PyTypeObject* type, PyObject*, PyObject*) noexcept {
  // Nor, before 3.12, does a subclass inherit it.
  if (type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  PyObject* self = type->tp_alloc(type, 0);
  if (self) as_fast_call(self).entry = call;
  return self;
}

void destroy(PyObject* self) noexcept {
  Py_XDECREF(as_fast_call(self).owner);
  Py_TYPE(self)->tp_free(self);
}

PyObject* attach(PyObject* self, PyObject* channel) noexcept {
  if (!is_allreduce(channel)) return PyErr_Format(PyExc_TypeError, "not an allreduce");
  as_fast_call(self).handle = nb::cast<ChannelHandle*>(nb::handle(channel));
  Py_XSETREF(as_fast_call(self).owner, Py_NewRef(channel));
  Py_RETURN_NONE;
}

}  // namespace

void bind_fast_call(nb::module_& module) {
  static PyMethodDef methods[] = {{"_attach", attach, METH_O, nullptr}, {}};
  static PyTypeObject type{};
  Py_SET_REFCNT(&type, 1);
  type.tp_name = "ssp_coll._engine.FastCallBase";
  type.tp_basicsize = sizeof(FastCall);
  type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL;
  type.tp_vectorcall_offset = offsetof(FastCall, entry);
  type.tp_call = PyVectorcall_Call;
  type.tp_new = create;
  type.tp_dealloc = destroy;
  type.tp_methods = methods;
  if (PyModule_AddType(module.ptr(), &type) < 0) throw nb::python_error();
}

}  // namespace ssp
