// What the page says about a call, a failure or the end of a loop, in a user's words.

export const MAY_HAVE_RUN = "Started; may have run";

export const CALL_FAILURES = new Map([
  ["denied", "denied"],
  ["not_run", "not run"],
  ["not_returned", MAY_HAVE_RUN],
  ["interrupted", MAY_HAVE_RUN],
  ["timeout", "Timed out; may have run"],
  ["invalid_output", "Ran; result unusable"],
]);

const ENDINGS = {
  max_turns: "The agent reached its limit of turns.",
  no_credits: "There are no credits left.",
  context_overflow: "This conversation is too long for the model.",
};

export const NO_ANSWER = "The model gave no answer.";
const SILENT = "The model stopped responding.";
const CAUSES = new Map([
  ["connection", "The connection to the model failed."],
  ["truncated", "The connection to the model broke off."],
  ["connect", "The model could not be reached."],
  ["first_byte", "The model did not respond."],
  ["silence", SILENT],
  ["progress", SILENT],
  ["server", "The model's service has a problem."],
  ["rate_limit", "The model's service is busy."],
  ["empty_reply", NO_ANSWER],
  ["max_tokens", "The model reached its token limit before it finished an answer."],
  ["worker_lost", "The server stopped while it was answering."],
  ["store", "The conversation could not be saved."],
  ["content_filter", "The model's service refused this content."],
  ["unsupported_file", "The model cannot read this kind of file."],
  ["invalid_output", "The model's answer did not have the required form."],
  ["quota", "The account with the model's service has no credit left."],
]);

export function causeOf(issue) {
  if (["blocked", "refusal"].includes(issue?.reason)) return issue.message;
  return CAUSES.get(issue?.reason) ?? CAUSES.get(issue?.scope);
}

/** The words for a bad end, and the issue's own where there are none: they help whoever runs the agent. */
export function endingOf({ reason, error }) {
  if (reason !== "error") return [ENDINGS[reason]];
  return causeOf(error) ? [causeOf(error)] : ["The agent could not finish.", error?.message];
}

export function duration(ms) {
  if (ms < 1000) return `${Math.ceil(ms)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7_200_000 ? `${Math.round(ms / 60_000)} min` : `${Math.round(ms / 3_600_000)} h`;
}
