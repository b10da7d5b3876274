// A queue that keeps its storage, where std::deque would allocate as it moves along.
#pragma once

#include <cstddef>
#include <vector>

namespace rdma {

template <typename T>
class Fifo {
 public:
  bool empty() const { return head_ == items_.size(); }
  size_t size() const { return items_.size() - head_; }
  T& operator[](size_t index) { return items_[head_ + index]; }
  const T& operator[](size_t index) const { return items_[head_ + index]; }
  T& push() { return items_.emplace_back(); }

  void pop() {
    items_[head_++] = T();
    if (head_ * 2 < items_.size()) return;
    items_.erase(items_.begin(), items_.begin() + head_);
    head_ = 0;
  }

  void clear() {
    items_.clear();
    head_ = 0;
  }

 private:
  std::vector<T> items_;
  size_t head_ = 0;
};

}  // namespace rdma
