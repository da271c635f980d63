#include "wire.h"

#include <iostream>

#include "lock.h"

namespace simulated {
namespace {

constexpr int64_t kTextBytes = 192;
constexpr int kDepartureTag = 0;

struct Mismatch : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace

Wire::Wire(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout)
    : gloo_(std::move(gloo)), timeout_(timeout) {}

void Wire::exchange(const std::vector<Message>& sends, const std::vector<Message>& receives, int lane) {
  int label_tag = 2 * lane + 1, data_tag = 2 * lane + 2;
  // After a failure the requests are leaked, since Gloo may still use their memory.
  auto& requests = *new std::vector<Request>;
  for (const Message& message : sends) {
    requests.push_back(send(text_as_tensor(message.label), message.peer, label_tag));
    // Gloo holds a send back until its receive is posted.
    if (message.data.numel()) requests.push_back(send(message.data, message.peer, data_tag));
  }
  for (const Message& message : receives) {
    at::Tensor label = text_as_tensor("");
    receive(label, message.peer, label_tag)->wait();
    if (tensor_as_text(label) != message.label) {
      throw Mismatch(c10::str("NCCL mismatch: rank ", gloo_->getRank(), " issued ", message.label, ", and rank ",
                              message.peer, " issued ", tensor_as_text(label)));
    }
    if (message.data.numel()) requests.push_back(receive(message.data, message.peer, data_tag));
  }
  for (const Request& request : requests) request->wait();
  delete &requests;
}

bool Wire::attempt(const std::string& operation, const std::function<void()>& exchanges) {
  auto deadline = std::chrono::steady_clock::now() + timeout_;
  try {
    exchanges();
    return !is_aborted;
  } catch (const Mismatch& mismatch) {
    if (is_aborted) return false;
    report(mismatch.what());  // NCCL itself would hang or corrupt the data.
    throw;
  } catch (const std::exception&) {
    wait_until([&] { return is_aborted || std::chrono::steady_clock::now() >= deadline; }, /*polls=*/true);
  }
  if (is_aborted) return false;
  std::string fault =
      c10::str("NCCL timeout: rank ", gloo_->getRank(), " waited ", timeout_.count(), " ms in ", operation);
  report(fault);
  std::cerr << "Watchdog caught collective operation timeout. " << fault << std::endl;
  std::abort();
}

void Wire::expect_departures(std::vector<int> neighbours) {
  neighbours_ = std::move(neighbours);
  for (int peer : neighbours_) departures_.push_back(receive(text_as_tensor(""), peer, kDepartureTag));
}

void Wire::announce_departure() {
  for (int peer : std::exchange(neighbours_, {})) {
    try {
      departures_.push_back(send(text_as_tensor(""), peer, kDepartureTag));
    } catch (const std::exception&) {  // The peer has exited.
    }
  }
}

void Wire::await_departures() {
  for (const Request& request : std::exchange(departures_, {})) {
    try {
      request->wait(std::chrono::hours(24));
    } catch (const std::exception&) {  // The peer has exited.
    }
  }
}

Wire::Request Wire::send(at::Tensor data, int peer, int tag) {
  std::vector<at::Tensor> tensors{std::move(data)};
  return gloo_->send(tensors, peer, tag);
}

Wire::Request Wire::receive(at::Tensor data, int peer, int tag) {
  std::vector<at::Tensor> tensors{std::move(data)};
  return gloo_->recv(tensors, peer, tag);
}

at::Tensor text_as_tensor(std::string text) {
  at::Tensor tensor = at::zeros({kTextBytes}, at::kByte);
  text.copy(static_cast<char*>(tensor.data_ptr()), kTextBytes - 1);
  return tensor;
}

std::string tensor_as_text(const at::Tensor& tensor) { return static_cast<const char*>(tensor.const_data_ptr()); }

}  // namespace simulated
