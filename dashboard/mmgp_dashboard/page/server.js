// Requests to the dashboard's server.
const MS_OF_PATIENCE = 8000;
const NO_ANSWER = "The dashboard does not answer. This is its last state, and the page keeps trying.";
const NO_TOKEN = "The dashboard has been started anew. Open its new URL, which `mmgp dashboard` prints.";

/**
 * Throws an error whose message is for the user.
 * @param {string} path
 * @param {RequestInit} options
 */
export async function request(path, options = { signal: AbortSignal.timeout(MS_OF_PATIENCE) }) {
  const response = await fetch(`api/${path}`, options).catch(() => null);
  if (!response) throw new Error(NO_ANSWER);
  if (response.status === 401) throw new Error(NO_TOKEN);
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The dashboard has answered with status ${response.status}.`);
}

/** @param {string} path */
async function read(path) {
  return (await request(path)).json().catch(() => Promise.reject(new Error(NO_ANSWER)));
}

/**
 * @param {string} job
 * @param {string} route
 */
export const pathOf = (job, route) => `processes/${encodeURIComponent(job)}/${route}`;

/**
 * @param {number} after
 * @returns {Promise<Overview>}
 */
export const fetchOverview = (after) => read(`overview?after=${after}`);

/**
 * @param {string} job
 * @param {string} query
 * @param {number} points
 * @returns {Promise<Scene>}
 */
export const fetchScene = (job, query, points) => read(pathOf(job, `scene?${query}&points=${points}`));
