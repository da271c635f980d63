const theme = getComputedStyle(document.body);
const [ink, faint, line, card] = ["ink", "faint", "line", "card"].map(name => theme.getPropertyValue(`--${name}`));
const axis = { gridcolor: line, zeroline: false, automargin: true, tickcolor: line, ticklabelstandoff: 4 };
const template = {
  layout: {
    font: { family: theme.fontFamily, size: 11.5, color: faint },
    paper_bgcolor: card,
    plot_bgcolor: card,
    margin: { l: 46, r: 10, t: 18, b: 26 },
    xaxis: axis,
    yaxis: { ...axis, ticklabelstandoff: 0, ticks: "outside", ticklen: 6 },
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: card, bordercolor: faint, font: { color: ink }, align: "left", namelength: -1 },
  },
};

// The charts over steps share their zoom.
function follow(leader, change) {
  const range = change["xaxis.range[0]"] !== undefined && [change["xaxis.range[0]"], change["xaxis.range[1]"]];
  if (!range && !change["xaxis.autorange"]) return;
  for (const chart of document.querySelectorAll("#steps .js-plotly-plot")) {
    if (chart !== leader) Plotly.update(chart, {}, range ? { "xaxis.range": range } : { "xaxis.autorange": true });
  }
}

function offerLog(button, chart) {
  const isLog = () => chart.layout.yaxis.type === "log";
  button.ariaPressed = isLog();
  button.onclick = () => {
    Plotly.relayout(chart, { "yaxis.type": isLog() ? "linear" : "log", "yaxis.autorange": true });
    button.ariaPressed = isLog();
  };
}

// One chart at a time, so that the page can be read and scrolled meanwhile.
(async () => {
  for (const [name, { data, layout }] of Object.entries(JSON.parse(document.getElementById("figures").textContent))) {
    await new Promise(resolve => setTimeout(resolve));
    const options = { displayModeBar: false, responsive: true, showTips: false };
    const chart = await Plotly.newPlot(name, data, { ...layout, template }, options);
    if (chart.closest("#steps")) chart.on("plotly_relayout", change => follow(chart, change));
    document.querySelectorAll(`[data-log=${name}]`).forEach(button => offerLog(button, chart));
  }
  document.body.dataset.drawn = "";
})();
