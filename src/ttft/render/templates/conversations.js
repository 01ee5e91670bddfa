addEventListener("click", ({ target }) => {
  target.closest(".unfold")?.parentElement.toggleAttribute("data-unfolded");
});
