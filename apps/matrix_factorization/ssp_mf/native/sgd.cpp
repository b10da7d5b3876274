// The inner loops of matrix factorization. A row holds its factors, then its bias.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace nb = nanobind;
using namespace nb::literals;

namespace {

struct Rating {
  int32_t user;
  int32_t item;
  float value;
};

template <typename T, typename Shape>
using Array = nb::ndarray<T, Shape, nb::c_contig, nb::device::cpu>;
using Records = Array<uint8_t, nb::shape<-1, sizeof(Rating)>>;
using Matrix = Array<float, nb::ndim<2>>;
using Vector = Array<float, nb::ndim<1>>;

// Every instruction set sums in these eight lanes, so results do not depend on the processor.
constexpr size_t kLanes = 8;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

// How many ratings ahead memory is fetched.
constexpr size_t kAhead = 8;

inline Lanes& lanes(float* at) { return *reinterpret_cast<Lanes*>(at); }

inline float total(const Lanes& v) {
  return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

struct Rows {
  explicit Rows(const Matrix& m) : data(m.data()), count(m.shape(0)), width(m.shape(1)) {}

  bool has(int32_t row) const { return static_cast<size_t>(row) < count; }
  float* operator[](int32_t row) const { return data + static_cast<size_t>(row) * width; }

  __attribute__((always_inline)) void prefetch(int32_t row) const {
    if (!has(row)) return;
    for (size_t i = 0; i < width; i += 64 / sizeof(float)) __builtin_prefetch((*this)[row] + i);
  }

  float* data;
  size_t count;
  size_t width;
};

// Factors that the data does not need decay towards zero, and x86 is slow on denormals.
struct FlushDenormals {
#if defined(__x86_64__)
  FlushDenormals() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _MM_SET_FLUSH_ZERO_MODE(saved); }
  unsigned saved = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

struct Pass {
  const Rating* ratings;
  size_t count;
  Rows users, items, updates;
  const float* item_rates;
  float rate, reg;
};

// With kFactors known, the loops unroll and rows stay in registers. 0 stands for any number.
template <size_t kFactors>
__attribute__((always_inline)) inline double descend(Pass pass) {
  const size_t factors = kFactors ? kFactors : pass.users.width - 1;
  pass.users.width = pass.items.width = pass.updates.width = factors + 1;
  const size_t whole = factors / kLanes * kLanes;
  double squares = 0;
  for (size_t n = 0; n < pass.count; ++n) {
    const Rating& next = pass.ratings[std::min(n + kAhead, pass.count - 1)];
    pass.users.prefetch(next.user);
    pass.items.prefetch(next.item);
    pass.updates.prefetch(next.item);

    const Rating rating = pass.ratings[n];
    if (!pass.users.has(rating.user) || !pass.items.has(rating.item)) {
      throw std::out_of_range("a rating names a row that does not exist");
    }
    float* p = pass.users[rating.user];
    float* q = pass.items[rating.item];
    float* d = pass.updates[rating.item];

    Lanes products = {};
    for (size_t f = 0; f < whole; f += kLanes) {
      products += lanes(p + f) * (lanes(q + f) + lanes(d + f));
    }
    const float item_bias = q[factors] + d[factors];
    float estimate = total(products) + p[factors] + item_bias;
    for (size_t f = whole; f < factors; ++f) estimate += p[f] * (q[f] + d[f]);
    const float error = rating.value - estimate;
    squares += error * error;

    const float item_rate = pass.item_rates[rating.item];
    const float user_step = pass.rate * error, user_decay = pass.rate * pass.reg;
    const float item_step = item_rate * error, item_decay = item_rate * pass.reg;
    for (size_t f = 0; f < whole; f += kLanes) {
      const Lanes user = lanes(p + f), item = lanes(q + f) + lanes(d + f);
      lanes(p + f) += user_step * item - user_decay * user;
      lanes(d + f) += item_step * user - item_decay * item;
    }
    for (size_t f = whole; f < factors; ++f) {
      const float user = p[f], item = q[f] + d[f];
      p[f] += user_step * item - user_decay * user;
      d[f] += item_step * user - item_decay * item;
    }
    p[factors] += user_step - user_decay * p[factors];
    d[factors] += item_step - item_decay * item_bias;
  }
  return squares;
}

__attribute__((always_inline)) inline double descend_any(const Pass& pass) {
  switch (pass.users.width - 1) {
    case 16:
      return descend<16>(pass);
    case 32:
      return descend<32>(pass);
    case 64:
      return descend<64>(pass);
    default:
      return descend<0>(pass);
  }
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) double descend_avx2(const Pass& pass) { return descend_any(pass); }
#endif

void check_widths(const Matrix& users, const Matrix& items) {
  if (users.shape(1) == 0 || users.shape(1) != items.shape(1)) {
    throw std::invalid_argument("users and items need equal widths of at least 1");
  }
}

Rating* ratings_of(const Records& records) { return reinterpret_cast<Rating*>(records.data()); }

double train(const Records& records, const Matrix& users, const Matrix& items,
             const Matrix& updates, const Vector& item_rates, float rate, float reg) {
  check_widths(users, items);
  check_widths(users, updates);
  if (updates.shape(0) != items.shape(0) || item_rates.shape(0) != items.shape(0)) {
    throw std::invalid_argument("items, updates and item_rates need equal lengths");
  }
  const Pass pass{ratings_of(records), records.shape(0),  Rows(users), Rows(items),
                  Rows(updates),       item_rates.data(), rate,        reg};
  [[maybe_unused]] FlushDenormals flush;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return descend_avx2(pass);
#endif
  return descend_any(pass);
}

void estimate(const Records& records, const Matrix& user_rows, const Matrix& item_rows,
              const Vector& out) {
  check_widths(user_rows, item_rows);
  if (out.shape(0) != records.shape(0)) throw std::invalid_argument("out has the wrong length");
  const Rows users(user_rows), items(item_rows);
  const Rating* ratings = ratings_of(records);
  const size_t count = records.shape(0), factors = users.width - 1;
  for (size_t n = 0; n < count; ++n) {
    items.prefetch(ratings[std::min(n + kAhead, count - 1)].item);
    float* p = users.has(ratings[n].user) ? users[ratings[n].user] : nullptr;
    float* q = items.has(ratings[n].item) ? items[ratings[n].item] : nullptr;
    float sum = (p ? p[factors] : 0) + (q ? q[factors] : 0);
    if (p && q) {
      Lanes products = {};
      size_t f = 0;
      for (; f + kLanes <= factors; f += kLanes) products += lanes(p + f) * lanes(q + f);
      for (; f < factors; ++f) sum += p[f] * q[f];
      sum += total(products);
    }
    out.data()[n] = sum;
  }
}

uint64_t split_mix(uint64_t& state) {
  uint64_t value = state += 0x9E3779B97F4A7C15;
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

// Fisher-Yates, with each partner drawn early enough to be in the cache when its turn comes.
void shuffle(const Records& records, uint64_t seed) {
  Rating* ratings = ratings_of(records);
  const size_t count = records.shape(0);
  constexpr size_t kDrawn = 4 * kAhead;
  size_t partners[kDrawn];
  for (size_t n = 0; n < count + kDrawn; ++n) {
    size_t& partner = partners[n % kDrawn];
    if (n >= kDrawn) std::swap(ratings[n - kDrawn], ratings[partner]);
    if (n < count) {
      partner = static_cast<size_t>((static_cast<__uint128_t>(split_mix(seed)) * (n + 1)) >> 64);
      __builtin_prefetch(ratings + partner);
    }
  }
}

}  // namespace

NB_MODULE(_sgd, m) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  // No conversions: a converted copy would swallow what is written to it.
  m.def("train", &train, "ratings"_a.noconvert(), "users"_a.noconvert(), "items"_a.noconvert(),
        "updates"_a.noconvert(), "item_rates"_a.noconvert(), "rate"_a, "reg"_a, unlocked);
  m.def("estimate", &estimate, "ratings"_a.noconvert(), "users"_a.noconvert(),
        "items"_a.noconvert(), "out"_a.noconvert(), unlocked);
  m.def("shuffle", &shuffle, "ratings"_a.noconvert(), "seed"_a, unlocked);
}
