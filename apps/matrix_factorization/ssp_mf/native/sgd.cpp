// The inner loops of matrix factorization. A row holds its factors, then its bias.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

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

// How one row moves in an epoch.
struct Step {
  float factor_rate;
  float factor_penalty;
  float bias_rate;
  float bias_penalty;
};

template <typename T, typename Shape>
using Array = nb::ndarray<T, Shape, nb::c_contig, nb::device::cpu>;
using Records = Array<uint8_t, nb::shape<-1, sizeof(Rating)>>;
using Steps = Array<float, nb::shape<-1, sizeof(Step) / sizeof(float)>>;
using Matrix = Array<float, nb::ndim<2>>;
using Vector = Array<float, nb::ndim<1>>;

// Every instruction set sums in these eight lanes, so results do not depend on the processor.
constexpr size_t kLanes = 8;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

using HalfLanes = float __attribute__((vector_size(kLanes / 2 * sizeof(float))));

// How many ratings ahead memory is fetched.
constexpr size_t kAhead = 16;

// Ratings have a deviation near 1, so a larger error than this is rare unless steps overshoot.
constexpr float kLargeError = 3;

inline Lanes& lanes(float* at) { return *reinterpret_cast<Lanes*>(at); }

__attribute__((always_inline)) inline float total(const Lanes& v) {
  const HalfLanes half = HalfLanes{v[0], v[1], v[2], v[3]} + HalfLanes{v[4], v[5], v[6], v[7]};
  const HalfLanes pairs = half + HalfLanes{half[2], half[3], half[2], half[3]};
  return pairs[0] + pairs[1];
}

__attribute__((always_inline)) inline float dot(float* a, float* b, size_t count) {
  size_t f = 0;
  float sum = 0;
  if (count >= kLanes) {
    Lanes products = lanes(a) * lanes(b);
    for (f = kLanes; f + kLanes <= count; f += kLanes) products += lanes(a + f) * lanes(b + f);
    sum = total(products);
  }
  for (; f < count; ++f) sum += a[f] * b[f];
  return sum;
}

struct Rows {
  explicit Rows(const Matrix& m) : data(m.data()), count(m.shape(0)), width(m.shape(1)) {}

  bool has(int32_t row) const { return static_cast<size_t>(row) < count; }
  float* operator[](int32_t row) const { return data + static_cast<size_t>(row) * width; }

  __attribute__((always_inline)) void prefetch(int32_t row) const {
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
  Rows users, items;
  const Step *user_steps, *item_steps;
  const float* item_ceilings;
  float ceiling_scale;
  bool damped;
};

// Shrinks `error` so that its step neither carries the estimate past the rating, nor moves one row
// by more than the other's length.
__attribute__((noinline, cold)) float damp(float error, float* p, float* q, size_t factors,
                                           float user_rate, float item_rate) {
  const float reach = user_rate * dot(q, q, factors) + item_rate * dot(p, p, factors);
  return error / std::max({1.0f, reach, std::max(user_rate, item_rate) * std::abs(error)});
}

// With kFactors known, the loops unroll and rows stay in registers. 0 stands for any number.
template <size_t kFactors>
__attribute__((always_inline)) inline double descend(Pass pass) {
  const size_t factors = kFactors ? kFactors : pass.users.width - 1;
  pass.users.width = pass.items.width = factors + 1;
  const size_t whole = factors / kLanes * kLanes;
  const float largest_square = pass.damped ? kLargeError * kLargeError : INFINITY;
  double squares = 0;
  for (size_t n = 0; n < pass.count; ++n) {
    if (n + kAhead < pass.count) {
      const Rating& next = pass.ratings[n + kAhead];
      if (pass.users.has(next.user) && pass.items.has(next.item)) {
        pass.users.prefetch(next.user);
        pass.items.prefetch(next.item);
        __builtin_prefetch(pass.user_steps + next.user);
        __builtin_prefetch(pass.item_steps + next.item);
      }
    }
    const Rating rating = pass.ratings[n];
    if (!pass.users.has(rating.user) || !pass.items.has(rating.item)) {
      throw std::out_of_range("a rating names a row that does not exist");
    }
    float* p = pass.users[rating.user];
    float* q = pass.items[rating.item];
    const Step &user = pass.user_steps[rating.user], &item = pass.item_steps[rating.item];
    const float user_rate = user.factor_rate;
    const float item_rate =
        std::min(item.factor_rate, pass.item_ceilings[rating.item] * pass.ceiling_scale);

    float error = (rating.value - p[factors] - q[factors]) - dot(p, q, factors);
    squares += error * error;
    if (error * error > largest_square) error = damp(error, p, q, factors, user_rate, item_rate);

    const float user_pull = user_rate * error, user_keep = 1 - user_rate * user.factor_penalty;
    const float item_pull = item_rate * error, item_keep = 1 - item_rate * item.factor_penalty;
    for (size_t f = 0; f < whole; f += kLanes) {
      const Lanes old_p = lanes(p + f), old_q = lanes(q + f);
      lanes(p + f) = user_keep * old_p + user_pull * old_q;
      lanes(q + f) = item_keep * old_q + item_pull * old_p;
    }
    for (size_t f = whole; f < factors; ++f) {
      const float old_p = p[f], old_q = q[f];
      p[f] = user_keep * old_p + user_pull * old_q;
      q[f] = item_keep * old_q + item_pull * old_p;
    }
    p[factors] += user.bias_rate * (error - user.bias_penalty * p[factors]);
    q[factors] += item.bias_rate * (error - item.bias_penalty * q[factors]);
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

const Step* steps_of(const Steps& steps, const Matrix& rows) {
  if (steps.shape(0) != rows.shape(0)) throw std::invalid_argument("each row needs one step");
  return reinterpret_cast<const Step*>(steps.data());
}

double train(const Records& records, const Matrix& users, const Matrix& items,
             const Steps& user_steps, const Steps& item_steps, const Vector& item_ceilings,
             float ceiling_scale, bool damped) {
  check_widths(users, items);
  if (item_ceilings.shape(0) != items.shape(0)) {
    throw std::invalid_argument("each item needs one ceiling");
  }
  const Pass pass{ratings_of(records),
                  records.shape(0),
                  Rows(users),
                  Rows(items),
                  steps_of(user_steps, users),
                  steps_of(item_steps, items),
                  item_ceilings.data(),
                  ceiling_scale,
                  damped};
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
    const int32_t next = ratings[std::min(n + kAhead, count - 1)].item;
    if (items.has(next)) items.prefetch(next);
    float* p = users.has(ratings[n].user) ? users[ratings[n].user] : nullptr;
    float* q = items.has(ratings[n].item) ? items[ratings[n].item] : nullptr;
    out.data()[n] = (p ? p[factors] : 0) + (q ? q[factors] : 0) + (p && q ? dot(p, q, factors) : 0);
  }
}

// Power iteration from the longest row, which is rarely far from the top direction.
float curvature(const Matrix& sample) {
  check_widths(sample, sample);
  constexpr int kIterations = 6;
  const Rows rows(sample);
  const int32_t count = static_cast<int32_t>(rows.count);
  const size_t factors = rows.width - 1;
  std::vector<float> direction(factors), image(factors);
  float length = 0;
  for (int32_t row = 0; row < count; ++row) {
    if (const float own = std::sqrt(dot(rows[row], rows[row], factors)); own > length) {
      length = own;
      std::copy_n(rows[row], factors, image.begin());
    }
  }
  for (int iteration = 0; iteration < kIterations && length > 0; ++iteration) {
    for (size_t f = 0; f < factors; ++f) direction[f] = std::exchange(image[f], 0) / length;
    for (int32_t row = 0; row < count; ++row) {
      const float weight = dot(rows[row], direction.data(), factors) / count;
      for (size_t f = 0; f < factors; ++f) image[f] += weight * rows[row][f];
    }
    length = std::sqrt(dot(image.data(), image.data(), factors));
  }
  return length;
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
  constexpr size_t kDrawn = 2 * kAhead;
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
        "user_steps"_a.noconvert(), "item_steps"_a.noconvert(), "item_ceilings"_a.noconvert(),
        "ceiling_scale"_a, "damped"_a, unlocked);
  m.def("curvature", &curvature, "sample"_a.noconvert(), unlocked);
  m.def("estimate", &estimate, "ratings"_a.noconvert(), "users"_a.noconvert(),
        "items"_a.noconvert(), "out"_a.noconvert(), unlocked);
  m.def("shuffle", &shuffle, "ratings"_a.noconvert(), "seed"_a, unlocked);
}
