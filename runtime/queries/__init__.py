"""From a question about one problem to an answer: planning, the engines that wrap others, and forecasts."""
