// What the device tells ledger.py, which keeps the clocks.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace simulator {

using at::Tensor;
using Numbers = std::vector<int64_t>;

constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr int MAX_DEVICES = 16;
constexpr int64_t HOST = -1;  // in place of a stream

// In the order of the handlers in native.py. A span is four numbers: block, first byte, end, whether it is written.
enum Report {
  ALLOCATION,     // address, bytes, stream, device
  KERNEL,         // stream, spans...
  RECORD_EVENT,   // event, stream
  WAIT_EVENT,     // event, stream
  HOST_WAIT,      // stream
  RECORD_STREAM,  // address, stream
};

using Listener = void (*)(int report, const char* name, const int64_t* numbers, int count);

static Listener listener = nullptr;
static int device_count = 1;
static thread_local int this_device = 0;
static thread_local int64_t this_stream[MAX_DEVICES];

static void tell(Report report, const Numbers& numbers, const std::string& name = "") {
  if (listener) listener(report, name.c_str(), numbers.data(), numbers.size());
}

static void add_span(Numbers& numbers, const Tensor& tensor, bool writes) {
  if (!tensor.numel()) return;
  int64_t item = tensor.itemsize(), first = tensor.storage_offset(), end = first + 1;
  for (int dim = 0; dim < tensor.dim(); dim++) end += (tensor.size(dim) - 1) * tensor.stride(dim);
  auto* storage = tensor.storage().unsafeGetStorageImpl();
  TORCH_CHECK(size_t(end * item) <= storage->nbytes(), "CUDA error: an illegal memory access (freed storage)");
  numbers.insert(numbers.end(), {int64_t(storage->data()), first * item, end * item, writes});
}

}  // namespace simulator
