// Carries the simulated NCCL's bytes between ranks, over Gloo's sends and receives.
#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace simulated {

struct Message {
  int peer;
  std::string label;  // the operation, on which both ends must agree
  at::Tensor data;    // contiguous, on the CPU
};

class Wire {
 public:
  Wire(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout);

  // Returns when every message was received, here and by the peers. Exchanges in different lanes do not meet.
  void exchange(const std::vector<Message>& sends, const std::vector<Message>& receives, int lane);

  // Runs an operation's exchanges, and returns whether they succeeded. If a peer is lost, it hangs as NCCL does, until
  // the communicator is aborted or the timeout ends the process.
  bool attempt(const std::string& operation, const std::function<void()>& exchanges);

  // A rank tells the others of its node when it destroys or aborts its communicator.
  void expect_departures(std::vector<int> neighbours);
  void announce_departure();
  // Returns when each neighbour has announced its departure or has exited.
  void await_departures();

  std::atomic<bool> is_aborted = false;

 private:
  using Request = c10::intrusive_ptr<c10d::Work>;

  Request send(at::Tensor data, int peer, int tag);
  Request receive(at::Tensor data, int peer, int tag);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::chrono::milliseconds timeout_;
  std::vector<int> neighbours_;
  std::vector<Request> departures_;
};

at::Tensor text_as_tensor(std::string text);
std::string tensor_as_text(const at::Tensor& tensor);

}  // namespace simulated
