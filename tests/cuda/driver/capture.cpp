// Capture of streams into graphs: its modes, and what spoils it. A graph holds nothing, and is never
// launched.
#include <thread>
#include <utility>

#include "cuda/driver/engine.hpp"

struct CUgraph_st {};

namespace stand_in {
namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Spoils each capture for which `conflicts` holds, and tells whether there was any.
template <class Conflicts>
bool spoil(Conflicts conflicts, bool spoils_unnamed) {
  bool any = spoils_unnamed && control().capturing;
  for (Stream& stream : all_streams()) {
    if (!stream.capture || !conflicts(stream)) continue;
    stream.capture->spoiled = true;
    any = true;
  }
  if (any) misuse(CUDA_SUCCESS, "a call that spoils a capture");
  return any;
}

}  // namespace

bool is_unsafe_in_capture() {
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  const bool minds_others = capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  const auto forbids = [&](const Stream& stream) {
    const Stream::Capture& capture = *stream.capture;
    return capture.thread == std::this_thread::get_id()
               ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
               : minds_others && capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  };
  return spoil(forbids, minds_others);
}

bool conflicts_with_capture(CUcontext context) {
  return spoil([&](const Stream& stream) { return stream.context == context; }, true);
}

CUresult exchange_capture_mode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult begin_capture(CUstream handle, CUstreamCaptureMode mode) {
  return in_context([&] {
    return on_stream(handle, [&](Stream& stream) {
      if (stream.is_default || stream.capture)
        return misuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream that cannot be captured");
      stream.capture = {.mode = mode, .thread = std::this_thread::get_id()};
      return CUDA_SUCCESS;
    });
  });
}

CUresult end_capture(CUstream handle, CUgraph* graph) {
  return in_context([&] {
    return on_stream(handle, [&](Stream& stream) {
      if (!stream.capture) return misuse(CUDA_ERROR_ILLEGAL_STATE, "ending a capture that never began");
      const bool spoiled = std::exchange(stream.capture, std::nullopt)->spoiled;
      *graph = spoiled ? nullptr : &the<CUgraph_st>();
      return spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
    });
  });
}

CUresult is_capturing(CUstream handle, CUstreamCaptureStatus* status) {
  return when_healthy([&] {
    const Stream* const stream = find_stream(handle);
    if (stream == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
    for (const Stream& other : all_streams()) {
      if (stream->is_default && other.context == stream->context && other.blocking && other.capture)
        return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    }
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (stream->capture)
      *status =
          stream->capture->spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
  });
}

CUresult graph_destroy(CUgraph /*graph*/) { return CUDA_SUCCESS; }

}  // namespace stand_in
