// A region over GPU memory that someone else allocated.
#pragma once

#include "rdma/native/descriptor.hpp"
#include "rdma/native/mapping.hpp"
#include "rdma/native/transport.hpp"

namespace rdma {

class DeviceRegion final : public Region {
 public:
  DeviceRegion(std::shared_ptr<std::byte> memory, size_t bytes, uint64_t id, Transport& registrar,
               int dmabuf_fd)
      : hold_(new Hold{std::move(memory), nullptr}) {
    data_ = hold_->memory.get();
    key_.id = id;
    key_.size = bytes;
    key_.arena_offset = kOutsideArena;
    hold_->enrolment = registrar.enroll_device(data_, key_, dmabuf_fd);
  }

  ~DeviceRegion() override {
    if (birthplace_.forked()) static_cast<void>(hold_.release());  // both are the parent's
  }

  void commit(size_t) override {}
  bool on_device() const override { return true; }

 private:
  struct Hold {
    std::shared_ptr<std::byte> memory;
    std::shared_ptr<void> enrolment;  // goes first
  };

  const Birthplace birthplace_;
  std::unique_ptr<Hold> hold_;
};

}  // namespace rdma
