// Device memory and pinned memory. Both are ordinary host memory.
#pragma once

#include <cstring>
#include <map>
#include <mutex>

#include "reports.h"

namespace simulator {

// Never destroyed, since tensors are still being freed while the process exits.
static auto& memory_lock = *new std::mutex;
static auto& pinned_blocks = *new std::map<const char*, size_t>;
// Frees are queued, not told: they happen inside the garbage collector and while exceptions unwind.
static auto& freed_blocks = *new Numbers;

static void release(void* address) {
  if (!address) return;
  std::lock_guard guard(memory_lock);
  pinned_blocks.erase(static_cast<char*>(address));
  freed_blocks.push_back(int64_t(address));
  free(address);
}

static bool is_pinned(const void* address) {
  std::lock_guard guard(memory_lock);
  auto block = pinned_blocks.upper_bound(static_cast<const char*>(address));
  if (block == pinned_blocks.begin()) return false;
  --block;
  return address < block->first + block->second;
}

struct Memory : c10::Allocator {
  static constexpr size_t ALIGNMENT = 512;
  const bool pins;

  explicit Memory(bool pins) : pins(pins) {}

#if RELEASE >= 203
  c10::DataPtr allocate(size_t bytes) override {
#else
  c10::DataPtr allocate(size_t bytes) const override {
#endif
    auto device = pins ? c10::Device(c10::kCPU) : c10::Device(CUDA, this_device);
    if (!bytes) return {nullptr, nullptr, &release, device};
    void* address = aligned_alloc(ALIGNMENT, (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
    TORCH_CHECK(address, "CUDA out of memory");
    memset(address, 0xFF, bytes);  // NaN in every float type, so that reading unwritten memory shows
    if (pins) {
      std::lock_guard guard(memory_lock);
      pinned_blocks[static_cast<char*>(address)] = bytes;
    }
    tell(ALLOCATION, {int64_t(address), int64_t(bytes), pins ? HOST : this_stream[this_device], this_device});
    return {address, address, &release, device};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const { memcpy(to, from, bytes); }
};

static Memory device_memory(false), pinned_memory(true);

// A CPU tensor over the same bytes. The ledger does not see what is done through it.
static Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::DataPtr bytes(const_cast<void*>(tensor.storage().data()), c10::Device(c10::kCPU));
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(bytes), nullptr, false);
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

}  // namespace simulator
