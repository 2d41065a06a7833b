// Events: places in a stream that can be asked about.
#include <utility>
#include <vector>

#include "cuda/driver/engine.hpp"

struct CUevent_st {
  CUcontext context = nullptr;
  stand_in::Stream* stream = nullptr;  // null until it is recorded, and so it reads as complete
  std::uint64_t mark = 0;
  bool asked = false;
  bool captured = false;
  // An event of a whole context has a mark for each of its streams.
  std::vector<std::pair<stand_in::Stream*, std::uint64_t>>
      context_marks{};  // NOLINT(readability-redundant-member-init)
};

namespace stand_in {
namespace {

// No mode allows a question about an event that was last recorded in a capture.
CUresult check_question(const CUevent_st& event) {
  if (!event.captured) return is_unsafe_in_capture() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
  if (event.stream->capture) event.stream->capture->spoiled = true;
  return misuse(CUDA_ERROR_CAPTURED_EVENT, "a question about a captured event");
}

}  // namespace

CUresult event_create(CUevent* event, unsigned /*flags*/) {
  return in_context([&] {
    *event = new CUevent_st{.context = current_context()};
    ++counters().events;
    return CUDA_SUCCESS;
  });
}

CUresult event_destroy(CUevent event) {
  return when_initialised([&] {
    if (event == nullptr) return misuse(CUDA_ERROR_INVALID_HANDLE, "destroying a null event");
    delete event;
    --counters().events;
    return control().sticky_error;
  });
}

CUresult event_record(CUevent event, CUstream handle) {
  return in_context([&] {
    return on_stream(handle, [&](Stream& stream) {
      if (event == nullptr || event->context != stream.context) {
        return misuse(CUDA_ERROR_INVALID_HANDLE, "an event recorded on a stream of another context");
      }
      *event = {.context = stream.context,
                .stream = &stream,
                .mark = stream.mark(),
                .captured = stream.capture.has_value()};
      ++counters().event_records;
      return CUDA_SUCCESS;
    });
  });
}

CUresult ctx_record_event(CUcontext context, CUevent event) {
  return when_healthy([&] {
    if (conflicts_with_capture(context)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (event == nullptr || event->context != context)
      return misuse(CUDA_ERROR_INVALID_HANDLE, "an event recorded for another context");
    *event = {.context = context};
    for (Stream* const stream : streams_of(context))
      event->context_marks.emplace_back(stream, stream->mark());
    return CUDA_SUCCESS;
  });
}

// However slow the caller is, its first question comes too early.
CUresult event_query(CUevent event) {
  return when_healthy([&] {
    if (const CUresult refusal = check_question(*event); refusal != CUDA_SUCCESS) return refusal;
    if (control().query_error != CUDA_SUCCESS) return control().query_error;
    for (const auto& [stream, mark] : event->context_marks) {
      if (!stream->advance_to(mark)) return CUDA_ERROR_NOT_READY;
    }
    if (event->stream == nullptr) return CUDA_SUCCESS;
    const bool done = std::exchange(event->asked, true) ? event->stream->advance_to(event->mark)
                                                        : event->stream->has_passed(event->mark);
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult event_synchronize(CUevent event) {
  return when_healthy([&] {
    if (const CUresult refusal = check_question(*event); refusal != CUDA_SUCCESS) return refusal;
    ++counters().blocking_waits;
    for (const auto& [stream, mark] : event->context_marks) stream->finish_to(mark);
    if (event->stream != nullptr) event->stream->finish_to(event->mark);
    return CUDA_SUCCESS;
  });
}

}  // namespace stand_in
