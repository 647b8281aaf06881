// CPU operations on pinned memory, which a copy in flight may still read or write.
#pragma once

#include <ATen/record_function.h>

#include "kernels.h"

namespace simulator {

static bool reads_only_the_shape(const std::string& name) {
  for (auto part : {"pin", "_like", "::new_", "::_to_copy", "::set_", "compatible"}) {
    if (name.find(part) != std::string::npos) return true;
  }
  return false;
}

static bool is_pinned_tensor(const Tensor& tensor) {
  bool is_plain = tensor.is_cpu() && !tensor.key_set().has(c10::DispatchKey::Python) && tensor.has_storage();
  return is_plain && is_pinned(tensor.storage().data());
}

static std::unique_ptr<at::ObserverContext> watch_host(const at::RecordFunction& call) {
  if (InsideKernel::depth || pinned_blocks.empty()) return nullptr;
  auto schema = call.operator_schema();
  if (!schema || call.inputs().size() != schema->arguments().size()) return nullptr;
  if (reads_only_the_shape(schema->name())) return nullptr;
  Numbers report{HOST};
  for (size_t i = 0; i < call.inputs().size(); i++) {
    auto& argument = call.inputs()[i];
    auto* alias = schema->arguments()[i].alias_info();
    bool is_viewed = alias && !alias->isWrite();
    std::vector<Tensor> tensors;
    if (argument.isTensor()) tensors = {argument.toTensor()};
    if (argument.isTensorList()) tensors = argument.toTensorVector();
    for (const Tensor& tensor : tensors) {
      if (!tensor.defined()) continue;
      if (tensor.is_cuda()) return nullptr;  // the device's work, which its kernel reports
      if (!is_viewed && is_pinned_tensor(tensor)) add_span(report, tensor, alias != nullptr);
    }
  }
  if (report.size() > 1) tell(KERNEL, report, schema->name());
  return nullptr;
}

}  // namespace simulator
