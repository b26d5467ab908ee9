// The URL's fragment, `#view?parameters`, which holds the state that must survive a reload.

/** Return the view's name in lower case, and its parameters as URLSearchParams. */
export function getRoute() {
  const [, view, query] = location.hash.match(/^#?([^?]*)(.*)$/);
  return { view, parameters: new URLSearchParams(query) };
}

/** Replace the current view's parameters without a new history entry. Takes the argument of URLSearchParams. */
export function setRouteParameters(parameters) {
  const query = String(new URLSearchParams(parameters));
  history.replaceState(null, "", `#${getRoute().view}${query && "?"}${query}`);
}
