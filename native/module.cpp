// The Python face of the extension. Tensors arrive as addresses, which the callers have checked and keep alive,
// so nothing here depends on torch's version. Every long call releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "layers.h"
#include "update.h"
#ifdef __linux__
#include "backstop.h"
#include "segment.h"
#endif

namespace nb = nanobind;
using namespace phalanx;

namespace {

using Address = uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T = char>
T* at(Address address) {
    return reinterpret_cast<T*>(address);
}

void bind_update(nb::module_& module) {
    using AdamRow = std::tuple<Address, Address, Address, Address, int, Address, int, size_t, int64_t, int, Address, uint32_t>;
    module.def("adam", [](const std::vector<AdamRow>& rows, double lr, double beta1, double beta2, double eps,
                          double weight_decay, double grad_scale, bool decoupled, int threads) {
        std::vector<AdamSlice> slices;
        for (auto [master, exp_avg, exp_avg_sq, grad, grad_type, copy, copy_type, count, step, moments, scales, counter] : rows)
            slices.push_back({{at<float>(master), at(exp_avg), at(exp_avg_sq), at(grad), Type(grad_type), at(copy),
                               Type(copy_type), count, Moments(moments), at<int32_t>(scales), counter}, step});
        adam(slices, {lr, beta1, beta2, eps, weight_decay, grad_scale, decoupled}, threads);
    }, WithoutGil());

    module.def("sum_of_squares", [](const std::vector<std::tuple<Address, int, size_t>>& rows, int threads) {
        std::vector<Values> tensors;
        for (auto [data, type, count] : rows) tensors.push_back({at(data), Type(type), count});
        return sum_of_squares(tensors, threads);
    }, WithoutGil());

    module.def("accumulate", [](Address total, Address term, int type, size_t count, int threads) {
        accumulate(at<float>(total), {at(term), Type(type), count}, threads);
    }, WithoutGil());

    module.def("sum", [](Address out, const std::vector<Address>& addresses, int type, size_t count, double divisor) {
        std::vector<const void*> terms;
        for (Address address : addresses) terms.push_back(at(address));
        kernels().sum(at(out), terms.data(), int(terms.size()), Type(type), count, divisor);
    }, WithoutGil());

    module.def("variants", [] {
        std::vector<std::string> names;
        for (auto variant = variants(); *variant; ++variant) names.push_back((*variant)->name);
        return names;
    });
    module.def("use_variant", use_variant);
}

void bind_layers(nb::module_& module) {
    module.def("attend", [](const std::vector<std::tuple<Address, ptrdiff_t, ptrdiff_t, ptrdiff_t>>& rows,
                            const std::vector<std::tuple<int, int, int>>& spans, int heads, int key_heads, int width,
                            float scale, int type, int threads) {
        std::vector<Strided> tensors;
        std::vector<Document> documents;
        for (auto [data, row, head, position] : rows) tensors.push_back({at(data), row, head, position});
        for (auto [row, start, length] : spans) documents.push_back({row, start, length});
        attend(tensors, documents, {heads, key_heads, width, scale, Type(type)}, threads);
    }, WithoutGil());

    module.def("rms_norm", [](Address input, Address addend, Address weight, Address out, Address total, size_t rows,
                              size_t width, float eps, int type, int threads) {
        rms_norm({at(input), at(addend), at(weight), nullptr, at(out), at(total), nullptr, rows, width, eps, Type(type)},
                 nullptr, threads);
    }, WithoutGil());

    module.def("rms_norm_backward", [](Address input, Address addend, Address weight, Address grad, Address out,
                                       Address weight_grad, size_t rows, size_t width, float eps, int type, int threads) {
        rms_norm({at(input), at(addend), at(weight), at(grad), at(out), nullptr, nullptr, rows, width, eps, Type(type)},
                 at(weight_grad), threads);
    }, WithoutGil());

    module.def("swiglu", [](Address gate, Address up, Address out, Address gate_grad, Address up_grad, size_t rows,
                            size_t width, size_t stride, int type, int threads) {
        swiglu({at(gate), at(up), at(out), at(gate_grad), at(up_grad), width, stride, Type(type)}, rows * width, threads);
    }, WithoutGil());

    module.def("rotate", [](Address input, Address cos, Address sin, Address out, size_t positions, size_t period,
                            size_t heads, size_t width, bool transposed, int type, int threads) {
        rotate({at(input), at(cos), at(sin), at(out), heads, width, transposed, Type(type)}, positions, period, threads);
    }, WithoutGil());

    using Factor = std::tuple<Address, ptrdiff_t, ptrdiff_t, int>;
    module.def("multiplies", [] { return kernels().multiply != nullptr; });
    module.def("multiply", [](Factor left, Factor right, Address bias, Address out, int terms, int threads) {
        auto lines = [](const Factor& of) { return Lines{at(std::get<0>(of)), std::get<1>(of), std::get<2>(of), std::get<3>(of)}; };
        multiply({lines(left), lines(right), at(bias), at(out), std::get<3>(right), terms}, threads);
    }, WithoutGil());

    module.def("cross_entropy", [](Address logits, Address labels, Address losses, size_t rows, size_t width, bool trains,
                                   int type, int threads) {
        cross_entropy(at(logits), at<int64_t>(labels), at<float>(losses), rows, width, trains, Type(type), threads);
    }, WithoutGil());

#ifdef _OPENMP
    module.attr("has_layers") = variants()[1] != nullptr;  // the portable kernels are slower than torch's
#else
    module.attr("has_layers") = false;
#endif
}

#ifdef __linux__

using Tensor = std::tuple<Address, std::string, size_t, size_t>;  // address, type, width, count
using Pieces = std::vector<size_t>;
using Batch = std::vector<std::tuple<Tensor, int>>;

char* data(const Tensor& tensor) { return at(std::get<0>(tensor)); }
Elements elements(const Tensor& tensor) { return {std::get<1>(tensor), std::get<2>(tensor), std::get<3>(tensor)}; }

std::vector<Message> messages(const Batch& batch) {
    std::vector<Message> all;
    for (const auto& [tensor, peer] : batch) all.push_back({data(tensor), elements(tensor), peer});
    return all;
}

void check_signals() {
    nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_segment(nb::module_& module) {
    nb::class_<Segment>(module, "Segment")
        .def_static("bytes_needed", Segment::bytes_needed)
        .def("__init__", [](Segment* self, int fd, int rank, std::vector<int> ranks, size_t slot_bytes,
                            size_t mail_bytes, double timeout) {
            new (self) Segment(fd, rank, std::move(ranks), slot_bytes, mail_bytes, timeout, check_signals);
        })
        .def("all_reduce", [](Segment& self, const Tensor& tensor, int type) {
            self.all_reduce(data(tensor), elements(tensor), Type(type));
        }, WithoutGil())
        .def("all_gather", [](Segment& self, Address full, const Tensor& shard, const Pieces& pieces) {
            self.all_gather(at(full), data(shard), elements(shard), pieces);
        }, WithoutGil())
        .def("reduce_scatter", [](Segment& self, const Tensor& shard, Address full, int type, const Pieces& pieces,
                                  bool accumulate) {
            self.reduce_scatter(data(shard), at(full), elements(shard), Type(type), pieces, accumulate);
        }, WithoutGil())
        .def("broadcast", [](Segment& self, const Tensor& tensor, int source) {
            self.broadcast(data(tensor), elements(tensor), source);
        }, WithoutGil())
        .def("all_to_all", [](Segment& self, const Batch& sends, const Batch& receives) {
            self.all_to_all(messages(sends), messages(receives));
        }, WithoutGil())
        .def("transfer", [](Segment& self, const Batch& sends, const Batch& receives) {
            self.transfer(messages(sends), messages(receives));
        }, WithoutGil())
        .def("close", &Segment::close);
}

#endif

}  // namespace

NB_MODULE(_native, module) {
    nb::set_leak_warnings(false);  // a script need not close its engine
    bind_update(module);
    bind_layers(module);
#ifdef __linux__
    bind_segment(module);
    nb::class_<Backstop>(module, "Backstop").def(nb::init<std::filesystem::path, int, int, double, double>());
#endif
}
