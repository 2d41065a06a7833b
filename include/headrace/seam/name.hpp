#pragma once

namespace headrace::detail {

/// The base of the types that users name in `Node<...>`.
struct TransportName {};

/// What a name stands for: its `capabilities`, and its `Driver`. The library's transports specialise this, so
/// that their names hold nothing and need no vendor's header.
template <class Name>
struct Backend : Name {};

}  // namespace headrace::detail
