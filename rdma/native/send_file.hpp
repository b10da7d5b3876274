// Gives a socket the pages of a file, where a send would fill fresh ones with a copy.
#pragma once

#include <pthread.h>
#include <sys/sendfile.h>

#include <cerrno>
#include <csignal>

namespace rdma {

// As sendfile, but without SIGPIPE, which that call has no flag to hold back.
inline ssize_t send_file(int socket, int file, off_t offset, size_t bytes) {
  sigset_t broken_pipe, before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  const ssize_t sent = sendfile(socket, file, &offset, bytes);
  const int error = errno;
  // A call that sent a part can have raised it too.
  if (const timespec no_wait{}; sent != static_cast<ssize_t>(bytes)) {
    sigtimedwait(&broken_pipe, nullptr, &no_wait);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = error;
  return sent;
}

}  // namespace rdma
