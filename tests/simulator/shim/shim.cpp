// Occupies the CUDA device type, which a CPU build of torch leaves vacant. native.py calls these functions.
#include <torch/library.h>

#include "boxing.h"
#include "device.h"
#include "host.h"

using namespace simulator;

static void register_kernels() {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl("empty.memory_format", simulator::empty);
  library->impl("empty_strided", simulator::empty_strided);
  library->impl("copy_", simulator::copy);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (name.name.rfind("aten::", 0) != 0 || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  }
}

extern "C" {

void set_device_count(int count) { device_count = count; }

void start(Listener to_tell) {
  listener = to_tell;
  c10::SetAllocator(CUDA, &device_memory);
  register_kernels();
  at::addGlobalCallback(at::RecordFunctionCallback(watch_host).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

void stop() { listener = nullptr; }

int64_t pop_freed() {
  std::lock_guard guard(memory_lock);
  if (freed_blocks.empty()) return 0;
  int64_t address = freed_blocks.back();
  freed_blocks.pop_back();
  return address;
}

bool is_pinned_address(const void* address) { return simulator::is_pinned(address); }

int get_device() { return this_device; }
void set_device(int device) { this_device = device; }
int64_t get_stream(int device) { return this_stream[device]; }
void set_stream(int device, int64_t stream) { this_stream[device] = stream; }
int64_t deal_stream(int priority) { return stream_from_pool(priority); }

// The one call of the driver's that we have. A stream that waits for the default one is not simulated.
int cuStreamCreate(int64_t* stream, unsigned flags) {
  constexpr int SUCCESS = 0, INVALID_VALUE = 1, NON_BLOCKING = 1;
  if (flags != NON_BLOCKING) return INVALID_VALUE;
  *stream = stream_outside_pools();
  return SUCCESS;
}

void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard guard(storage->device());
  auto fresh = device_memory.allocate(bytes);
  if (bytes && storage->nbytes()) memcpy(fresh.get(), storage->data(), std::min(bytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}

#if RELEASE >= 202
void refuse_storage(c10::TensorImpl* tensor, const char* message) {
  tensor->release_storage_and_set_meta_custom_data_ptr_error_msg_(std::string(message));
}
#endif

void alias_on_host(c10::TensorImpl* tensor, c10::TensorImpl* out) {
  auto alias = on_host(Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor)));
  out->set_storage_keep_dtype(alias.storage());
  out->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
}

}  // extern "C"
