// The transport over libibverbs. docs/verbs.md describes its protocol.
#pragma once

#include "rdma/native/transport.hpp"
#include "rdma/native/verbs/config.hpp"

namespace rdma::verbs {

// Why this build or this host's libraries cannot use verbs, with the fix. Empty if they can.
std::string library_problem();

// Throws TransportError or ResourceError.
std::shared_ptr<Transport> open_transport(Config);

}  // namespace rdma::verbs
