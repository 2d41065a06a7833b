// A worker sends batches into a pool on the GPU, and a kernel consumes each one where it landed. The trainer
// never waits for a kernel: each lease goes back to the pool when its stream has finished with it.
#include <cuda_runtime.h>

#include <chrono>
#include <cstdint>
#include <future>
#include <iostream>
#include <numeric>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <headrace/cuda.hpp>
#include <headrace/headrace.hpp>
#include <headrace/transport/tcp.hpp>

namespace hr = headrace;
using namespace std::chrono_literals;

using Node = hr::Node<hr::Tcp>;

namespace {

using Value = std::uint32_t;
using Sum = unsigned long long;  // what atomicAdd takes

constexpr hr::Tag batch_tag{1};
constexpr unsigned batches = 64;
constexpr unsigned batch_values = 1U << 18;
constexpr unsigned block_threads = 256;
// Far fewer than are sent, so leases must come back.
constexpr std::size_t pool_batches = 4;

void check(const hr::Result& result) {
  if (result.error) throw std::system_error(result.error);
}

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

std::vector<Value> make_batch(unsigned number) {
  std::vector<Value> values(batch_values);
  std::iota(values.begin(), values.end(), number * batch_values);
  return values;
}

/// Each value is weighted by its place, so that a shifted or reordered piece changes the sum.
__global__ void weighted_sum(const Value* values, Sum* sum) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(sum, Sum{values[i]} * (i + 1));
}

Sum expected_sum(unsigned number) {
  Sum sum = 0;
  Sum weight = 0;
  for (const Value value : make_batch(number)) sum += value * ++weight;
  return sum;
}

/// It needs no GPU, and could be on another host.
void work(const std::string& address) {
  Node node;
  hr::Channel channel = node.connect(address);
  for (unsigned number = 0; number < batches; ++number) {
    const std::vector<Value> batch = make_batch(number);
    check(channel.send(batch_tag, std::as_bytes(std::span{batch})).wait(30s));
  }
  check(channel.close().wait(30s));
}

void train() {
  Node node;
  hr::Pool pool{node.allocate(pool_batches * batch_values * sizeof(Value), hr::Memory::cuda(0))};
  hr::Buffer sums = node.allocate(batches * sizeof(Sum), hr::Memory::cuda(0));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));

  hr::Listener listener = node.listen("127.0.0.1:0");
  std::future<void> worker = std::async(std::launch::async, work, listener.address());
  std::optional<hr::Channel> channel = listener.try_accept(30s);
  if (!channel) throw std::runtime_error("the worker did not connect");

  for (unsigned number = 0; number < batches; ++number) {
    // When the pool is full, this waits for a kernel to give a lease back.
    hr::Result got = channel->recv(batch_tag, pool).wait(30s);
    check(got);
    weighted_sum<<<batch_values / block_threads, block_threads, 0, stream>>>(
        static_cast<const Value*>(got.buffer.device_data()), static_cast<Sum*>(sums.device_data()) + number);
    check(cudaGetLastError());
    got.buffer.release_after(stream);
  }
  check(channel->close().wait(30s));
  worker.get();

  std::vector<Sum> found(batches);
  check(cudaStreamSynchronize(stream));
  check(cudaMemcpy(found.data(), sums.device_data(), sums.size(), cudaMemcpyDeviceToHost));
  check(cudaStreamDestroy(stream));
  for (unsigned number = 0; number < batches; ++number) {
    if (found[number] != expected_sum(number))
      throw std::runtime_error("the kernel's sum of batch " + std::to_string(number) + " is wrong");
  }
  std::cout << batches << " batches went through a pool of " << pool_batches << ", and every sum is right\n";
}

}  // namespace

int main() {
  try {
    train();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "cuda_kernel: " << error.what() << '\n';
    return 1;
  }
}
