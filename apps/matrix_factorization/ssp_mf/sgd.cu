// The step of native/sgd.cpp on a GPU. Each thread takes a run of ratings and locks nothing, so of
// two threads that meet in a row, one may lose its step.
struct Rating {
  int user;
  int item;
  float value;
};

extern "C" __global__ void descend(const Rating* ratings, long long count, long long workers,
                                   float* users, const float* items, float* updates, float* alarm,
                                   const float* item_rates, long long factors, float rate,
                                   float reg, float error_limit) {
  const long long worker = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (worker >= workers) return;
  const long long begin = worker * count / workers, end = (worker + 1) * count / workers;
  float squares = 0;
  for (long long n = begin; n < end; ++n) {
    const Rating rating = ratings[n];
    float* p = users + rating.user * (factors + 1);
    const float* q = items + rating.item * (factors + 1);
    float* d = updates + rating.item * (factors + 1);

    const float item_bias = q[factors] + d[factors];
    float estimate = p[factors] + item_bias;
    for (long long f = 0; f < factors; ++f) estimate += p[f] * (q[f] + d[f]);
    const float error = rating.value - estimate;
    squares += error * error;

    const float item_rate = item_rates[rating.item];
    for (long long f = 0; f < factors; ++f) {
      const float user = p[f], update = d[f], item = q[f] + update;
      p[f] = user + rate * (error * item - reg * user);
      d[f] = update + item_rate * (error * user - reg * item);
    }
    p[factors] += rate * (error - reg * p[factors]);
    d[factors] += item_rate * (error - reg * item_bias);
  }
  if (!(squares <= error_limit * error_limit * (end - begin))) *alarm = 1;
}
