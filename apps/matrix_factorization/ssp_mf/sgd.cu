// The step of native/sgd.cpp on a GPU. A warp works on one rating at a time, with a lane for every
// 32nd number of the two rows, so its loads are coalesced. Each warp takes a run of ratings and
// locks nothing, so of two warps that meet in a row, one may lose its step.
struct Rating {
  int user;
  int item;
  float value;
};

struct Step {
  float factor_rate;
  float factor_penalty;
  float bias_rate;
  float bias_penalty;
};

constexpr int kWarp = 32;
constexpr float kLargeError = 3;

// Every lane gets the same bits, so branches on the sum keep the warp together.
__device__ float warp_sum(float x) {
  for (int apart = kWarp / 2; apart; apart /= 2) x += __shfl_xor_sync(0xffffffff, x, apart);
  return x;
}

__device__ float larger(float a, float b) { return a > b ? a : b; }

extern "C" __global__ void descend(const Rating* ratings, long long count, long long warps,
                                   float* users, float* items, float* alarm, long long factors,
                                   const Step* user_steps, const Step* item_steps,
                                   const float* item_ceilings, float ceiling_scale, int damped,
                                   float error_limit) {
  const long long warp = (static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
  if (warp >= warps) return;
  const int lane = threadIdx.x % kWarp;
  // No number of a row is read or written by two lanes of a warp, which so need no fence.
  const bool has_bias = lane == factors % kWarp;
  const long long begin = warp * count / warps, end = (warp + 1) * count / warps;
  float squares = 0;
  for (long long n = begin; n < end; ++n) {
    const Rating rating = ratings[n];
    float* p = users + rating.user * (factors + 1);
    float* q = items + rating.item * (factors + 1);
    const Step user = user_steps[rating.user], item = item_steps[rating.item];
    const float ceiling = item_ceilings[rating.item] * ceiling_scale;
    const float user_rate = user.factor_rate;
    const float item_rate = ceiling < item.factor_rate ? ceiling : item.factor_rate;

    float estimate = has_bias ? p[factors] + q[factors] : 0;
    for (long long f = lane; f < factors; f += kWarp) estimate += p[f] * q[f];
    float error = rating.value - warp_sum(estimate);
    squares += error * error;
    if (damped && error * error > kLargeError * kLargeError) {
      float reach = 0;
      for (long long f = lane; f < factors; f += kWarp) {
        reach += user_rate * q[f] * q[f] + item_rate * p[f] * p[f];
      }
      const float stretch = larger(user_rate, item_rate) * larger(error, -error);
      error /= larger(1, larger(warp_sum(reach), stretch));
    }

    for (long long f = lane; f < factors; f += kWarp) {
      const float old_p = p[f], old_q = q[f];
      p[f] = old_p + user_rate * (error * old_q - user.factor_penalty * old_p);
      q[f] = old_q + item_rate * (error * old_p - item.factor_penalty * old_q);
    }
    if (has_bias) {
      p[factors] += user.bias_rate * (error - user.bias_penalty * p[factors]);
      q[factors] += item.bias_rate * (error - item.bias_penalty * q[factors]);
    }
  }
  if (lane == 0 && !(squares <= error_limit * error_limit * (end - begin))) *alarm = 1;
}
