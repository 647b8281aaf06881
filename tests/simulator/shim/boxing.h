// Old releases cannot pass a process group or a work between Python and an operator. These two stand in.
#pragma once

#if RELEASE < 203
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

namespace simulator {

struct FinishedWork : c10d::Work {
  c10::intrusive_ptr<c10::ivalue::Future> future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());

  explicit FinishedWork(std::vector<at::Tensor> result) {
    future->markCompleted(result);
    finish();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

TORCH_LIBRARY(simulator, library) {
  library.def("address_of", [](const c10::intrusive_ptr<c10d::ProcessGroup>& group) { return int64_t(group.get()); });
  library.def("finished_work", [](std::vector<at::Tensor> result) -> c10::intrusive_ptr<c10d::Work> {
    return c10::make_intrusive<FinishedWork>(std::move(result));
  });
}

}  // namespace simulator
#endif
