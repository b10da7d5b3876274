// The header that opens a broadcast. Every rank adds one to a sum, from which each learns whether
// all name the same root, and what that root sends. A small array rides in it.
#include <cstring>
#include <string_view>

#include "ssp_coll/native/python/bindings.hpp"
#include "ssp_coll/native/python/numpy.hpp"

namespace ssp {
namespace {

using namespace nb::literals;

struct Header {
  int64_t callers;
  // With these two sums, each rank can tell whether every caller's root equals its own.
  int64_t roots;
  int64_t squared_roots;
  // The rest is zero but for the root's part.
  uint8_t has_root;
  uint8_t type_number;  // NumPy's
  uint8_t dim_count;
  uint8_t is_inline;
  uint16_t inline_bytes;
  uint16_t note_bytes;
  union {
    npy_intp dims[36];
    char note[sizeof dims];  // describes bytes that are no plain array of numbers
  };
  char data[1024];

  bool agrees_on(int64_t root) const {
    return roots == callers * root && squared_roots == callers * root * root;
  }
  nb::object dtype() const {
    PyArray_Descr* found = PyArray_DescrFromType(type_number);
    if (!found) throw nb::python_error();
    return nb::steal(reinterpret_cast<PyObject*>(found));
  }
  Dims shape() const { return {dims, std::min<size_t>(dim_count, std::size(dims))}; }
};

constexpr npy_intp kHeaderWords = sizeof(Header) / sizeof(int64_t);

Header& header_in(nb::handle words) { return *static_cast<Header*>(PyArray_DATA(as_array(words))); }

bool is_plain(nb::handle object, int flags) {
  if (!PyArray_CheckExact(object.ptr())) return false;
  PyArrayObject* array = as_array(object);
  return PyArray_ISNUMBER(array) && PyArray_ISNOTSWAPPED(array) && PyArray_CHKFLAGS(array, flags);
}

// Whether the arguments need neither checking nor converting by Python.
bool are_plain(nb::handle x, nb::handle out, bool is_root) {
  if (!is_root) {
    return (x.is_none() || PyArray_CheckExact(x.ptr())) &&
           (out.is_none() || is_plain(out, NPY_ARRAY_CARRAY));
  }
  if (!is_plain(x, NPY_ARRAY_CARRAY_RO)) return false;
  const Dims dims = dims_of(as_array(x));
  auto* dtype = reinterpret_cast<PyObject*>(PyArray_DESCR(as_array(x)));
  return dims.count <= std::extent_v<decltype(Header::dims)> &&
         (out.is_none() || is_array_like(out, dtype, dims, NPY_ARRAY_CARRAY));
}

void describe(Header& header, PyArrayObject* array, std::string_view note) {
  header.has_root = true;
  header.type_number = PyArray_TYPE(array);
  if (note.size() > sizeof header.note) throw nb::value_error("the note is too long");
  header.note_bytes = note.size();
  if (note.size() > 0) {
    note.copy(header.note, note.size());
  } else {
    header.dim_count = PyArray_NDIM(array);
    std::copy_n(PyArray_DIMS(array), header.dim_count, header.dims);
  }
  const size_t bytes = PyArray_NBYTES(array);
  header.is_inline = bytes <= sizeof header.data;
  if (!header.is_inline) return;
  header.inline_bytes = bytes;
  std::memcpy(header.data, PyArray_DATA(array), bytes);
}

void write(Header& header, int64_t root) {
  std::memset(&header, 0, sizeof header);
  header.callers = 1;
  header.roots = root;
  header.squared_roots = root * root;
}

nb::object new_words() {
  PyObject* words = PyArray_SimpleNew(1, &kHeaderWords, NPY_INT64);
  if (!words) throw nb::python_error();
  return nb::steal(words);
}

// This rank's header, as an array of words. `bytes` is None but on the root.
nb::object write_header(int64_t root, nb::handle bytes, nb::bytes note) {
  nb::object words = new_words();
  write(header_in(words), root);
  if (bytes.is_none()) return words;
  if (!is_plain(bytes, NPY_ARRAY_CARRAY_RO)) throw nb::type_error("not a plain array");
  describe(header_in(words), as_array(bytes), {note.c_str(), note.size()});
  return words;
}

// The result, if the summed header holds all of a plain array that fits `out`. Otherwise None.
nb::object read_inline_array(nb::handle words, int64_t root, nb::handle out) {
  const Header& header = header_in(words);
  if (!header.agrees_on(root) || !header.is_inline || header.note_bytes > 0) return nb::none();
  const nb::object dtype = header.dtype();
  nb::object result = out.is_none() ? new_array(dtype, header.shape()) : nb::borrow(out);
  if (!is_array_like(result, dtype, header.shape(), NPY_ARRAY_CARRAY)) return nb::none();
  const size_t bytes = PyArray_NBYTES(as_array(result));
  std::memcpy(PyArray_DATA(as_array(result)), header.data, std::min(bytes, sizeof header.data));
  return result;
}

// Sums the header for arguments that are plain.
class PlainBroadcast {
 public:
  PlainBroadcast(nb::object sum_header, int rank, int size)
      : sum_header_(std::move(sum_header)), rank_(rank), size_(size) {}

  // The result; or, in a tuple, the summed header from which Python must go on; or None if the
  // arguments are not plain, and nothing was sent.
  nb::object attempt(nb::handle x, nb::handle root_object, nb::handle out) {
    if (!PyLong_CheckExact(root_object.ptr())) return nb::none();
    int overflow = 0;
    const int64_t root = PyLong_AsLongAndOverflow(root_object.ptr(), &overflow);
    if (root < 0 || root >= size_ || !are_plain(x, out, root == rank_)) return nb::none();
    nb::object words = spare_words_ ? std::move(spare_words_) : new_words();
    write(header_in(words), root);
    if (root == rank_) describe(header_in(words), as_array(x), {});

    PyObject* const in_place[] = {words.ptr(), words.ptr()};
    auto sum = [&] { return PyObject_Vectorcall(sum_header_.ptr(), in_place, 2, nullptr); };
    if (!nb::steal(call_python(sum))) throw nb::python_error();
    nb::object result = read_inline_array(words, root, out);
    if (result.is_none()) return nb::make_tuple(words);
    spare_words_ = std::move(words);
    return result;
  }

 private:
  const nb::object sum_header_;
  const int rank_;
  const int size_;
  nb::object spare_words_;
};

// None if the ranks name different roots. Otherwise the dtype (None if the root has ended), the
// shape, the note, and the data or None.
nb::object read_header(nb::handle words, int64_t root) {
  const Header& header = header_in(words);
  if (!header.agrees_on(root)) return nb::none();
  nb::list shape;
  for (size_t at = 0; at < header.shape().count; ++at) shape.append(header.dims[at]);
  const nb::bytes note(header.note, std::min<size_t>(header.note_bytes, sizeof header.note));
  const nb::bytes data(header.data, std::min<size_t>(header.inline_bytes, sizeof header.data));
  return nb::make_tuple(header.has_root ? header.dtype() : nb::none(), shape, note,
                        header.is_inline ? nb::object(data) : nb::none());
}

}  // namespace

void bind_broadcast(nb::module_& module) {
  import_numpy();
  module.attr("HEADER_WORDS") = kHeaderWords;
  nb::class_<PlainBroadcast>(module, "PlainBroadcast")
      .def(nb::init<nb::object, int, int>())
      .def("attempt", &PlainBroadcast::attempt, "x"_a.none(), "root"_a.none(), "out"_a.none());
  module.def("write_header", &write_header, "root"_a, "bytes"_a.none(), "note"_a);
  module.def("read_header", &read_header);
}

}  // namespace ssp
