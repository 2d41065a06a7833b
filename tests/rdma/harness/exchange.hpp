// Traffic with every byte checked, to put through a link in some unusual state.
#pragma once

#include "rdma/harness/spy.hpp"
#include "support/link.hpp"

namespace test {

// Sends the whole of one buffer into another, with a pattern of its own for each seed.
void pass_buffer(Link& link, hr::Buffer& source, hr::Buffer& destination, std::uint64_t seed);

// Sends a burst of small and middling messages each way. Then it moves `size` bytes as a message, as a raw
// span, as a write and as a read.
void exchange_everything(Link& link, std::size_t size);

// Polls until the first chunk is exposed. The sender polls last, so the receiver has yet to see its
// descriptor.
void poll_until_lent(Link& link, const Spy& spy);

}  // namespace test
