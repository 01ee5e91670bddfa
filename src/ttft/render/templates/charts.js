// A finger that drags over a chart means to scroll the page, not to zoom.
const hasTouch = matchMedia("(any-pointer: coarse)").matches;

function drawChart(chart) {
  const { data, layout } = JSON.parse(chart.dataset.figure);
  if (hasTouch) layout.dragmode = false;
  layout.uirevision = "kept";  // Drawn again with new data, it keeps its zoom.
  return Plotly.react(chart, data, layout, { responsive: true, displayModeBar: false });
}

function drawCharts() {
  document.querySelectorAll(".chart").forEach(drawChart);
}
drawCharts();
