// CUDA kernels: the CPU's, run at once, with what they read and write told to the ledger.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include <set>

#include "memory.h"

namespace simulator {

#if RELEASE >= 202
using std::optional;
#else
using c10::optional;
#endif

const c10::DispatchKeySet ON_CUDA(c10::DispatchKey::CUDA), ON_CPU(c10::DispatchKey::CPU);
// The host needs the result of these, or its size.
const std::set<std::string> BLOCKING = {
    "_local_scalar_dense", "equal",   "nonzero",  "masked_select", "bincount",
    "repeat_interleave",   "_unique", "_unique2", "unique_dim",    "unique_consecutive",
};

// While one exists, CPU operations on this thread are the device's work, not the host's.
struct InsideKernel {
  static inline thread_local int depth = 0;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  InsideKernel() { depth++; }
  ~InsideKernel() { depth--; }
};

static Tensor empty(c10::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<c10::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, ON_CUDA, c10::dtype_or_default(dtype), format);
}

static Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<c10::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, ON_CUDA, c10::dtype_or_default(dtype));
}

static Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(to.is_meta() || !from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.is_meta() || !to.numel() || to.is_same(from)) return to;
  int64_t stream = this_stream[(to.is_cuda() ? to : from).get_device()];
  Numbers report{stream};
  add_span(report, from, false);
  add_span(report, to, true);
  {
    InsideKernel inside;
    on_host(to).copy_(on_host(from));
  }
  std::string name = to.is_cpu() ? "D2H" : from.is_cpu() ? "H2D" : "copy_";
  tell(KERNEL, report, name);
  bool to_pageable = to.is_cpu() && !is_pinned(to.storage().data());
  if (name != "copy_" && (!non_blocking || to_pageable)) tell(HOST_WAIT, {stream}, name);
  return to;
}

template <class Change>
static void change_tensors(c10::IValue& value, Change change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> changed;
    for (const Tensor& tensor : value.toTensorVector()) changed.push_back(change(tensor));
    value = changed;
  } else if (value.isOptionalTensorList()) {
    c10::List<optional<Tensor>> changed;
    for (auto tensor : value.toOptionalTensorVector()) changed.push_back(tensor ? change(*tensor) : tensor);
    value = changed;
  }
}

// One call of an operator: its arguments go to the host, and its results come back.
struct Launch {
  const std::string name;
  Numbers report{0};
  int device = -1;
  bool blocks = false;
  std::vector<Tensor> arguments;  // aliases own no memory, and the caller may have kept no reference
  std::vector<std::pair<Tensor, Tensor>> written;  // each with its alias on the host

  Tensor to_host(const Tensor& tensor, const c10::Argument& formal) {
    if (!tensor.defined()) return tensor;
    bool writes = formal.alias_info() && formal.alias_info()->isWrite();
    bool is_index = formal.name() == "indices" && name.find("index") != std::string::npos;
    blocks |= is_index && (tensor.scalar_type() == at::kBool || !tensor.is_cuda());
    if (!tensor.is_cuda()) {
      TORCH_CHECK(is_index || (!tensor.dim() && !writes),
                  "Expected all tensors to be on the same device, but found cuda and cpu in ", name);
      return tensor;
    }
    TORCH_CHECK(device < 0 || device == tensor.get_device(), "Expected all tensors to be on the same device in ", name);
    device = tensor.get_device();
    arguments.push_back(tensor);
    add_span(report, tensor, writes);
    bool may_grow = writes && !tensor.numel() && formal.is_out();  // an alias cannot
    Tensor alias = may_grow ? Tensor(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type())) : on_host(tensor);
    if (writes) written.emplace_back(tensor, alias);
    return alias;
  }

  void fill(const Tensor& tensor, const Tensor& values) {
    on_host(tensor).copy_(values);
    add_span(report, tensor, true);
  }

  void resize_outputs() {
    for (auto& [tensor, alias] : written) {
      if (tensor.sizes() != alias.sizes()) fill(tensor.resize_(alias.sizes()), alias);
    }
  }

  Tensor to_device(const Tensor& result) {
    if (!result.defined()) return result;
    for (auto& [tensor, alias] : written) {
      if (alias.is_same(result)) return tensor;
    }
    Tensor tensor = result.is_non_overlapping_and_dense()
                        ? simulator::empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, {}, {})
                        : simulator::empty(result.sizes(), result.scalar_type(), {}, {}, {}, {});
    fill(tensor, result);
    return tensor;
  }
};

static bool touches_no_bytes(const c10::FunctionSchema& schema, const std::string& name) {
  auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || name == "set_" || name == "resize_" || name == "is_set_to";
}

static void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& formals = op.schema().arguments();
  size_t first = stack->size() - formals.size();
  Launch launch{op.schema().name().substr(strlen("aten::"))};
  if (touches_no_bytes(op.schema(), launch.name)) {
    c10::DeviceGuard guard((*stack)[first].toTensor().device());
    return op.redispatchBoxed(ON_CPU, stack);
  }
  for (size_t i = 0; i < formals.size(); i++) {
    c10::IValue& argument = (*stack)[first + i];
    TORCH_CHECK(!argument.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    change_tensors(argument, [&](const Tensor& tensor) { return launch.to_host(tensor, formals[i]); });
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      launch.device = argument.toDevice().index();
      argument = c10::Device(c10::kCPU);
    }
  }
  c10::DeviceGuard guard(c10::Device(CUDA, launch.device < 0 ? this_device : launch.device));
  int64_t stream = launch.report[0] = this_stream[this_device];
  {
    InsideKernel inside;
    op.redispatchBoxed(ON_CPU, stack);
    launch.resize_outputs();
    for (size_t i = first; i < stack->size(); i++) {
      change_tensors((*stack)[i], [&](const Tensor& result) { return launch.to_device(result); });
    }
  }
  tell(KERNEL, launch.report, launch.name);
  if (launch.blocks || BLOCKING.count(launch.name)) tell(HOST_WAIT, {stream}, launch.name);
}

}  // namespace simulator
