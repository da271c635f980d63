// A process group backend that blocks where ProcessGroupNCCL blocks.
//
// - The first operation connects the communicator, and stops the host until all ranks have issued theirs.
// - Operations run in issue order on the communicator's stream, after the work of the stream that issued them.
// - `wait` orders the current stream after the operation, and does not stop the host.
// - A send ends only when its receive has begun. The members of one batch do not block each other.
// - `shutdown` waits for the operations in flight, and then for the node's other ranks. `abort` waits for nothing.
#pragma once

#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "streams.h"
#include "wire.h"

namespace simulated {

class NcclBackend : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  // `node` and `gpu_uuids`, by device index, tell which ranks share a node or a GPU.
  NcclBackend(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout, std::string node,
              std::vector<std::string> gpu_uuids);
  ~NcclBackend() override;

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override { return add_transfer({tensors.at(0), peer, true}); }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override { return add_transfer({tensors.at(0), peer, false}); }

  void shutdown() override;
  void abort() override;

 private:
  // A collective is one message to every rank, followed by a local step on the messages that arrived.
  struct Collective {
    std::string label;
    Tensors reads, writes;
    Tensors outgoing;  // by rank, as host aliases
    std::function<void(const Tensors& incoming)> finish;
    bool is_async;
    std::optional<int> only_sender;
  };

  struct Transfer {
    at::Tensor tensor;
    int peer;
    bool is_send;
  };

  static constexpr int kAllRanks = -1;

  void check(const at::Tensor& tensor);
  void connect();
  StreamIndex stream_for(int peer);
  WorkPtr issue(Collective collective);
  WorkPtr issue(const std::vector<Transfer>& transfers, int only_peer);
  WorkPtr add_transfer(Transfer transfer);

  std::shared_ptr<Wire> wire_;
  std::string node_;
  std::vector<std::string> gpu_uuids_;
  std::optional<c10::DeviceIndex> gpu_;
  bool is_connected_ = false, spans_nodes_ = false;
  // A send or receive outside a batch has a communicator and a stream for its pair of ranks.
  std::map<int, StreamIndex> streams_;
  std::optional<std::vector<Transfer>> batch_;
};

}  // namespace simulated
