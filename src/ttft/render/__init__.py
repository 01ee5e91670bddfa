"""Each report is built once as blocks, which one writer prints and another makes a page of."""
