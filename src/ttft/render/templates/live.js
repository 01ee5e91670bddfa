async function refresh() {
  try {
    const response = await fetch(location.origin + location.pathname);
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const main = document.querySelector("main"), next = page.querySelector("main");
    const opened = new Map([...main.querySelectorAll("details")].map(d => [d.dataset.id, d.open]));
    for (const each of next.querySelectorAll("details")) each.open = opened.get(each.dataset.id) ?? each.open;
    if (getSelection().isCollapsed) {  // Or a fix that is being copied would lose its selection.
      main.querySelectorAll(".chart").forEach(chart => Plotly.purge(chart));
      main.replaceWith(next);
      drawCharts();
    }
  } catch (error) {
    document.querySelector("h1").textContent = "The proxy does not answer. These are its last figures.";
  }
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
