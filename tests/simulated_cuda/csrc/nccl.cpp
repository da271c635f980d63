#include "nccl.h"

#include <future>

#include "lock.h"
#include "memory.h"

namespace simulated {
namespace {

constexpr int kSharedLane = 0, kPairLane = 1;

// Like ProcessGroupNCCL's, it keeps a collective's tensors from the allocator until it is waited for.
class NcclWork : public c10d::Work {
 public:
  NcclWork(StreamIndex stream, std::vector<at::Tensor> held)
      : stream_(stream), gpu_(as_torch_stream(stream).device_index()), end_(clock_of(stream)), held_(std::move(held)) {}

  ~NcclWork() override {
    for (const auto& tensor : held_) record_stream(tensor.storage().data_ptr(), stream_);
  }

  bool isCompleted() override { return query(end_); }

  void synchronize() override {
    order_after(current_stream(gpu_), end_);
    held_.clear();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (stops_the_host || timeout != kNoTimeout) wait_on_host(end_);
    return true;
  }

  bool stops_the_host = false;

 private:
  StreamIndex stream_;
  c10::DeviceIndex gpu_;
  Clock end_;
  std::vector<at::Tensor> held_;
};

at::Tensor flat_alias(const at::Tensor& tensor) {
  PlainDispatch plain;
  return host_alias(tensor).as_strided({tensor.numel()}, {1});
}

std::vector<at::Tensor> flat_shards(const at::Tensor& whole, int count) {
  PlainDispatch plain;
  return flat_alias(whole).view({count, whole.numel() / count}).unbind();
}

std::string label_of(const std::string& operation, const at::Tensor& tensor) {
  return c10::str(operation, " of ", tensor.numel(), " ", tensor.scalar_type());
}

// It goes in rank order and rounds after each rank, as a ring does.
at::Tensor reduce_in_order(const std::vector<at::Tensor>& terms, c10d::ReduceOp::RedOpType op) {
  using c10d::ReduceOp;
  at::Tensor total = terms[0].clone();
  for (const at::Tensor& term : c10::ArrayRef(terms).slice(1)) {
    if (op == ReduceOp::SUM || op == ReduceOp::AVG) {
      total.add_(term);
    } else if (op == ReduceOp::PRODUCT) {
      total.mul_(term);
    } else {
      TORCH_CHECK(op == ReduceOp::MIN || op == ReduceOp::MAX, "the simulated NCCL lacks reduction ", int(op));
      total = op == ReduceOp::MIN ? total.minimum(term) : total.maximum(term);
    }
  }
  return op == ReduceOp::AVG ? total.div(std::ssize(terms)) : total;
}

auto copying_to(std::vector<at::Tensor> targets) {
  return [targets](const std::vector<at::Tensor>& incoming) {
    for (size_t rank = 0; rank < targets.size(); rank++) targets[rank].copy_(incoming[rank].view_as(targets[rank]));
  };
}

auto reducing_into(at::Tensor target, c10d::ReduceOp::RedOpType op) {
  return [target, op](const std::vector<at::Tensor>& incoming) { target.copy_(reduce_in_order(incoming, op)); };
}

}  // namespace

NcclBackend::NcclBackend(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout, std::string node,
                         std::vector<std::string> gpu_uuids)
    : Backend(gloo->getRank(), gloo->getSize()),
      wire_(std::make_shared<Wire>(gloo, timeout)),
      node_(std::move(node)),
      gpu_uuids_(std::move(gpu_uuids)) {}

NcclBackend::~NcclBackend() {
  // Peers may still read from these connections, so they stay open until the process exits.
  if (wire_) new std::shared_ptr<Wire>(wire_);
}

NcclBackend::WorkPtr NcclBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  check(tensors.at(0));
  at::Tensor data = flat_alias(tensors[0]);
  auto finish = reducing_into(data, options.reduceOp);
  return issue({label_of("all_reduce", data), {}, tensors, Tensors(size_, data), finish, options.asyncOp});
}

NcclBackend::WorkPtr NcclBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  check(tensors.at(0));
  int root = options.rootRank;
  at::Tensor data = flat_alias(tensors[0]);
  Collective collective{c10::str(label_of("broadcast", data), " from rank ", root)};
  (root == rank_ ? collective.reads : collective.writes) = tensors;
  collective.outgoing = Tensors(size_, data);
  collective.finish = [data, root](const Tensors& incoming) { data.copy_(incoming[root]); };
  collective.is_async = options.asyncOp;
  collective.only_sender = root;
  return issue(std::move(collective));
}

NcclBackend::WorkPtr NcclBackend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                            const c10d::AllgatherOptions& options) {
  check(inputs.at(0));
  Tensors targets, outgoing(size_, flat_alias(inputs[0]));
  for (const auto& output : outputs.at(0)) targets.push_back(host_alias(output));
  return issue({label_of("all_gather", inputs[0]), inputs, outputs[0], outgoing, copying_to(targets), options.asyncOp});
}

NcclBackend::WorkPtr NcclBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                                  const c10d::AllgatherOptions& options) {
  check(input);
  check(output);
  TORCH_CHECK_TYPE(input.dtype() == output.dtype(), "output tensor must have the same type as input tensor");
  TORCH_CHECK_VALUE(input.numel() * size_ == output.numel(),
                    "output tensor size must be equal to world_size times input tensor size");
  Tensors outgoing(size_, flat_alias(input));
  auto finish = copying_to(flat_shards(output, size_));
  return issue({label_of("all_gather", input), {input}, {output}, outgoing, finish, options.asyncOp});
}

NcclBackend::WorkPtr NcclBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                                       const c10d::ReduceScatterOptions& options) {
  check(input);
  check(output);
  TORCH_CHECK_TYPE(input.dtype() == output.dtype(), "input tensor must be the same type as the output tensor.");
  TORCH_CHECK_VALUE(input.numel() == output.numel() * size_,
                    "input tensor must be the same size as output size times world size");
  auto finish = reducing_into(flat_alias(output), options.reduceOp);
  return issue(
      {label_of("reduce_scatter", output), {input}, {output}, flat_shards(input, size_), finish, options.asyncOp});
}

NcclBackend::WorkPtr NcclBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                                  const c10d::AllgatherOptions& options) {
  WorkPtr last;
  for (size_t index = 0; index < inputs.size(); index++)
    last = _allgather_base(outputs.at(index), inputs[index], options);
  return last;
}

NcclBackend::WorkPtr NcclBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                                  const c10d::ReduceScatterOptions& options) {
  WorkPtr last;
  for (size_t index = 0; index < inputs.size(); index++)
    last = _reduce_scatter_base(outputs.at(index), inputs[index], options);
  return last;
}

NcclBackend::WorkPtr NcclBackend::barrier(const c10d::BarrierOptions& options) {
  c10::DeviceIndex gpu = options.device_ids.empty() ? gpu_.value_or(current_gpu()) : options.device_ids[0];
  Tensors token{at::zeros({1}, c10::Device(c10::kCUDA, gpu))};
  WorkPtr work = allreduce(token, {});
  static_cast<NcclWork&>(*work).stops_the_host = true;
  if (!options.asyncOp) work->wait();
  return options.asyncOp ? work : nullptr;
}

NcclBackend::WorkPtr NcclBackend::endCoalescing() {
  auto transfers = std::exchange(batch_, std::nullopt).value();
  return transfers.empty() ? nullptr : issue(transfers, kAllRanks);
}

void NcclBackend::shutdown() {
  if (!wire_ || wire_->is_aborted) return;
  for (const auto& [peer, stream] : streams_) wait_on_host(clock_of(stream), /*is_event=*/true);
  PlainDispatch plain;
  wire_->announce_departure();
  wire_->await_departures();
  if (is_connected_ && !spans_nodes_) wire_.reset();  // Every rank has finished, so the connections may close.
}

void NcclBackend::abort() {
  if (!wire_) return;
  wire_->is_aborted = true;
  for (const auto& [peer, stream] : streams_) abandon(stream);
  PlainDispatch plain;
  wire_->announce_departure();
}

void NcclBackend::check(const at::Tensor& tensor) {
  TORCH_CHECK_WITH(DistBackendError, wire_ && !wire_->is_aborted, "NCCL communicator was aborted on rank ", rank_, ".");
  TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
  TORCH_CHECK_TYPE(tensor.scalar_type() != at::kShort && !tensor.is_complex(),
                   "Input tensor data type is not supported for NCCL process group: ", tensor.scalar_type());
  if (!gpu_) gpu_ = tensor.get_device();
  TORCH_CHECK(*gpu_ == tensor.get_device(), "the tensor is on ", tensor.device(),
              ", and the communicator on cuda:", int(*gpu_));
}

void NcclBackend::connect() {
  if (is_connected_) return;
  PlainDispatch plain;
  std::string ours = c10::str(node_, "\n", gpu_uuids_.at(*gpu_));
  std::vector<Message> sends, receives;
  for (int peer = 0; peer < size_; peer++) {
    if (peer == rank_) continue;
    sends.push_back({peer, "connect", text_as_tensor(ours)});
    receives.push_back({peer, "connect", text_as_tensor("")});
  }
  wire_->exchange(sends, receives, kSharedLane);
  std::vector<int> neighbours;
  for (const Message& message : receives) {
    std::string theirs = tensor_as_text(message.data);
    TORCH_CHECK_WITH(DistBackendError, theirs != ours, "NCCL error: invalid usage. Duplicate GPU detected : rank ",
                     rank_, " and rank ", message.peer, " both on CUDA device ", int(*gpu_));
    if (theirs.starts_with(node_ + "\n")) neighbours.push_back(message.peer);
  }
  spans_nodes_ = neighbours.size() < receives.size();
  wire_->expect_departures(std::move(neighbours));
  is_connected_ = true;
}

// Returns the stream for operations with `peer`, ordered after the caller's current one.
StreamIndex NcclBackend::stream_for(int peer) {
  if (peer == kAllRanks) connect();
  if (!streams_.contains(peer)) streams_[peer] = new_stream(*gpu_, "NCCL's stream");
  order_after(streams_[peer], clock_of(current_stream(*gpu_)));
  return streams_[peer];
}

NcclBackend::WorkPtr NcclBackend::issue(Collective collective) {
  Launch launch(collective.label, stream_for(kAllRanks));
  for (const auto& tensor : collective.reads) note_read(launch, tensor);
  for (const auto& tensor : collective.writes) note_write(launch, tensor);
  Tensors held = std::exchange(collective.reads, {});
  for (auto& tensor : std::exchange(collective.writes, {})) held.push_back(std::move(tensor));

  auto body = [wire = wire_, rank = rank_, collective] {
    const Tensors& outgoing = collective.outgoing;
    auto sends_data = [&](int sender) { return collective.only_sender.value_or(sender) == sender; };
    at::Tensor nothing = at::empty({0});
    Tensors incoming = outgoing;
    std::vector<Message> sends, receives;
    for (int peer = 0; peer < std::ssize(outgoing); peer++) {
      if (peer == rank) continue;
      incoming[peer] = sends_data(peer) ? at::empty_like(outgoing[peer]) : nothing;
      sends.push_back({peer, collective.label, sends_data(rank) ? outgoing[peer] : nothing});
      receives.push_back({peer, collective.label, incoming[peer]});
    }
    if (wire->attempt(collective.label, [&] { wire->exchange(sends, receives, kSharedLane); }))
      collective.finish(incoming);
  };
  launch.enqueue(body, /*waits_for_peers=*/true);
  auto work = c10::make_intrusive<NcclWork>(launch.stream, std::move(held));
  if (collective.is_async) return work;
  work->synchronize();
  return nullptr;
}

NcclBackend::WorkPtr NcclBackend::add_transfer(Transfer transfer) {
  check(transfer.tensor);
  if (!batch_) return issue({transfer}, transfer.peer);
  batch_->push_back(std::move(transfer));
  return nullptr;
}

NcclBackend::WorkPtr NcclBackend::issue(const std::vector<Transfer>& transfers, int only_peer) {
  struct WithPeer {
    std::vector<Message> sends, receives;
  };

  Launch launch(transfers.size() > 1   ? "a batch of transfers"
                : transfers[0].is_send ? "a send"
                                       : "a receive",
                stream_for(only_peer));
  std::map<int, WithPeer> by_peer;
  for (const auto& [tensor, peer, is_send] : transfers) {
    (is_send ? note_read : note_write)(launch, tensor);
    record_stream(tensor.storage().data_ptr(), launch.stream);
    auto& messages = is_send ? by_peer[peer].sends : by_peer[peer].receives;
    messages.push_back({peer, label_of("a transfer", tensor), flat_alias(tensor)});
  }

  auto body = [wire = wire_, by_peer, name = launch.name, lane = only_peer == kAllRanks ? kSharedLane : kPairLane] {
    // Gloo waits for one request at a time, so each peer needs a thread if it is not to hold up the others.
    std::vector<std::future<void>> exchanges;
    for (const auto& entry : by_peer) {
      exchanges.push_back(std::async(std::launch::async, [&, &messages = entry.second] {
        wire->attempt(name, [&] { wire->exchange(messages.sends, messages.receives, lane); });
      }));
    }
    for (auto& exchange : exchanges) exchange.get();
  };
  launch.enqueue(body, /*waits_for_peers=*/true);
  return c10::make_intrusive<NcclWork>(launch.stream, Tensors{});
}

}  // namespace simulated
