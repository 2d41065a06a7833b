// Traffic with every byte checked, to put through a link in some unusual state.
#pragma once

#include "rdma/harness/spy.hpp"
#include "support/link.hpp"

namespace test {

// Sends the whole of one buffer into another, with a pattern of its own for each seed.
void pass_buffer(Link& link, hr::Buffer& source, hr::Buffer& destination, std::uint64_t seed);

// Gives pieces of this size, one at the start of each stride.
std::vector<hr::Slice> pieces_of(hr::Buffer& buffer, std::size_t size, std::size_t stride);

// Sends one list into another of the same length in bytes.
void pass_pieces(Link& link, const std::vector<hr::Slice>& sources,
                 const std::vector<hr::Slice>& destinations);

// Sends a burst of small and middling messages each way. Then it moves `size` bytes as a message, as a raw
// span, as a write and as a read.
void exchange_everything(Link& link, std::size_t size);

// Polls until the first chunk is announced. The sender polls last, so the receiver has yet to see that.
void poll_until_lent(Link& link, const Spy& spy);

}  // namespace test
