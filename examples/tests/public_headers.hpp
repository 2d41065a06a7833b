// Read before cuda_kernel.cu, so that one slow run of nvcc shows that it accepts every public header.
#pragma once

#include <headrace/auth.hpp>
#include <headrace/cuda.hpp>
#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>
#if WITH_RDMA
#include <headrace/transport/rdma.hpp>
#endif
#if WITH_FABRIC
#include <headrace/transport/fabric.hpp>
#endif
#if WITH_DLPACK
#include <headrace/dlpack.hpp>
#endif

/// Never called, so the templates are checked and no code is made of them.
inline void instantiate_templates() {
  headrace::Node<headrace::Shm, headrace::Tcp> node;
#if WITH_RDMA
  const headrace::Node<headrace::Rdma> rdma;
#endif
#if WITH_FABRIC
  const headrace::Node<headrace::Fabric> fabric;
#endif
#if WITH_DLPACK
  headrace::Buffer buffer = node.allocate(1);
  buffer = headrace::from_dlpack(headrace::to_dlpack(buffer, {kDLUInt, 8, 1}, {}));
#endif
}
