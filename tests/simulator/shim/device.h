// The device as torch's C++ sees it. Autograd switches and orders streams through this.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>

#include "memory.h"

namespace simulator {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// torch makes 32 streams for each of four priorities, and deals them in turn.
constexpr int PRIORITIES = 4, STREAMS_PER_PRIORITY = 32;

static int64_t stream_from_pool(int priority) {
  static std::atomic<int> dealt[PRIORITIES];
  int pool = std::clamp(-priority, 0, PRIORITIES - 1);
  return 1 + pool * STREAMS_PER_PRIORITY + dealt[pool]++ % STREAMS_PER_PRIORITY;
}

static int64_t stream_outside_pools() {
  static std::atomic<int64_t> last{PRIORITIES * STREAMS_PER_PRIORITY};
  return ++last;
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {CUDA, DeviceIndex(this_device)}; }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.index() >= 0) this_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    auto old = getDevice();
    setDevice(device);
    return old;
  }

  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }

  Stream getStream(Device device) const noexcept override {
    if (device.index() < 0) device = getDevice();
    return Stream(Stream::UNSAFE, device, this_stream[device.index()]);
  }

  Stream getStreamFromGlobalPool(Device device, bool is_high_priority) const override {
    return Stream(Stream::UNSAFE, device, stream_from_pool(is_high_priority ? 1 - PRIORITIES : 0));
  }

  Stream exchangeStream(Stream stream) const noexcept override {
    auto old = getStream(stream.device());
    this_stream[stream.device_index()] = stream.id();
    return old;
  }

  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    static std::atomic<int64_t> last{0};
    if (!*event) *event = reinterpret_cast<void*>(++last);
    tell(RECORD_EVENT, {int64_t(*event), stream.id()});
  }

  void block(void* event, const Stream& stream) const override {
    if (event) tell(WAIT_EVENT, {int64_t(event), stream.id()});
  }

  bool queryEvent(void*) const override { return false; }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
  void synchronizeStream(const Stream& stream) const override { tell(HOST_WAIT, {stream.id()}, "synchronize"); }

  void recordDataPtrOnStream(const c10::DataPtr& bytes, const Stream& stream) const override {
    tell(RECORD_STREAM, {int64_t(bytes.get()), stream.id()});
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace simulator

namespace at {

// Releases differ in which of these they declare, so none says `override`.
struct CUDAHooks : CUDAHooksInterface {
  using Index = decltype(std::declval<CUDAHooksInterface>().current_device());

  CUDAHooks(CUDAHooksArgs) {}
  void init() const {}
  void initCUDA() const {}
  bool hasCUDA() const { return true; }
  std::string showConfig() const { return "  - a simulated GPU\n"; }
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(Index) const { return true; }
  bool isPinnedPtr(const void* address) const { return simulator::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const { return &simulator::pinned_memory; }
  DeviceIndex deviceCount() const { return simulator::device_count; }
  int getNumGPUs() const { return simulator::device_count; }
  DeviceIndex getCurrentDevice() const { return simulator::this_device; }
  Index current_device() const { return simulator::this_device; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
