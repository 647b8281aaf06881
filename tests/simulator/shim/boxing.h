// What an operator that is written in Python cannot do with its script objects.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/library.h>

#if RELEASE < 203
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#endif

namespace simulator {

TORCH_LIBRARY_FRAGMENT(simulator, library) {
  library.def("kind_of", [](const c10::intrusive_ptr<c10d::ReduceOp>& op) { return int64_t(op->op_); });
}

// Old releases cannot pass a process group or a work between Python and an operator. These two stand in.
#if RELEASE < 203
struct FinishedWork : c10d::Work {
  c10::intrusive_ptr<c10::ivalue::Future> future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());

  explicit FinishedWork(std::vector<at::Tensor> result) {
    future->markCompleted(result);
    finish();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

TORCH_LIBRARY_FRAGMENT(simulator, library) {
  library.def("address_of", [](const c10::intrusive_ptr<c10d::ProcessGroup>& group) { return int64_t(group.get()); });
  library.def("finished_work", [](std::vector<at::Tensor> result) -> c10::intrusive_ptr<c10d::Work> {
    return c10::make_intrusive<FinishedWork>(std::move(result));
  });
}
#endif

}  // namespace simulator
