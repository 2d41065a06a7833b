// The policy by which weights spread, and the digest by which they are checked.
#include "weights.hpp"

#include <openssl/evp.h>
#include <pybind11/stl.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "gil.hpp"
#include "headrace/weights/distribution.hpp"

namespace binding {
namespace {

using headrace::detail::Instant;
using headrace::detail::weights::Distribution;
using headrace::detail::weights::SubscriberId;
using headrace::detail::weights::Version;

using Gmac = std::array<unsigned char, 16>;

/// GMAC is the fastest digest that libcrypto has. Its key here is zero, since it is to find changes and not
/// forgeries.
std::optional<Gmac> gmac_of(std::span<const py::buffer_info> pieces) {
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> context{EVP_CIPHER_CTX_new(),
                                                                                &EVP_CIPHER_CTX_free};
  const std::array<unsigned char, 16> zeros{};
  if (!context ||
      EVP_EncryptInit_ex(context.get(), EVP_aes_128_gcm(), nullptr, zeros.data(), zeros.data()) != 1)
    return std::nullopt;
  int length = 0;
  for (const py::buffer_info& piece : pieces) {
    const auto* const bytes = static_cast<const unsigned char*>(piece.ptr);
    if (EVP_EncryptUpdate(context.get(), nullptr, &length, bytes, static_cast<int>(piece.size)) != 1)
      return std::nullopt;
  }
  Gmac gmac{};
  if (EVP_EncryptFinal_ex(context.get(), gmac.data(), &length) != 1) return std::nullopt;
  if (EVP_CIPHER_CTX_ctrl(context.get(), EVP_CTRL_GCM_GET_TAG, int{gmac.size()}, gmac.data()) != 1)
    return std::nullopt;
  return gmac;
}

/// The pieces are contiguous arrays of bytes, which make one chunk.
py::bytes digest_chunk(const std::vector<py::buffer>& pieces) {
  std::vector<py::buffer_info> views;
  views.reserve(pieces.size());
  for (const py::buffer& piece : pieces) views.push_back(piece.request());
  const std::optional<Gmac> gmac = [&] {
    const WithoutGil released;
    return gmac_of(views);
  }();
  if (!gmac) throw std::runtime_error{"libcrypto cannot compute AES-GMAC, with which weights are checked"};
  return {reinterpret_cast<const char*>(gmac->data()), gmac->size()};
}

headrace::detail::Duration length_of(double seconds) {
  return headrace::Timeout{std::chrono::duration<double>{seconds}}.duration();
}

Instant instant_at(double seconds) { return Instant{length_of(seconds)}; }

}  // namespace

void bind_weights(py::module_& module) {
  module.def("digest_chunk", &digest_chunk);

  py::class_<Distribution>(module, "Distribution")
      .def(py::init([](double peer_timeout) { return Distribution{length_of(peer_timeout)}; }))
      .def("withdraw_snapshot", &Distribution::withdraw_snapshot)
      .def("on_published", &Distribution::on_published)
      .def("on_joined", [](Distribution& self, SubscriberId id, bool listens,
                           double now) { self.on_joined(id, listens, instant_at(now)); })
      .def("on_left", &Distribution::on_left)
      .def("on_heard",
           [](Distribution& self, SubscriberId id, double now) { self.on_heard(id, instant_at(now)); })
      .def("on_fetch_began", &Distribution::on_fetch_began)
      .def("on_fetch_ended", &Distribution::on_fetch_ended)
      .def("on_progress", [](Distribution& self, SubscriberId id, Version version, std::uint64_t checked,
                             double now) { self.on_progress(id, version, checked, instant_at(now)); })
      .def("on_unreachable", [](Distribution& self, SubscriberId id, std::uint64_t assignment,
                                double now) { self.on_unreachable(id, assignment, instant_at(now)); })
      .def("on_altered", &Distribution::on_altered)
      .def("plan", [](Distribution& self, double now) { return self.plan(instant_at(now)); })
      .def("order_of",
           [](const Distribution& self, SubscriberId id) -> py::object {
             const auto order = self.order_of(id);
             if (!order) return py::none{};
             return py::make_tuple(order->version, order->assignment, order->parent, order->limit);
           })
      .def("repairs", [](const Distribution& self) {
        using namespace py::literals;
        const auto& repairs = self.repairs();
        return py::dict{"left"_a = repairs.left, "silent"_a = repairs.silent, "lagging"_a = repairs.lagging,
                        "unreachable"_a = repairs.unreachable, "altered"_a = repairs.altered};
      });
}

}  // namespace binding
