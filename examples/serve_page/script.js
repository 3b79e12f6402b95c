// The page of serve.py. Questions, answers, notes and file names are users' text, so they are only ever set as text.
// The policy in index.html makes the browser refuse any string that is set as HTML.

const MIN_DEFAULT_COVERAGE = 0.5; // the page starts at the strictest risk under which the model answers this much
const MIN_LISTED_PROBABILITY = 0.01;

const element = (id) => document.getElementById(id);
let needsImage = true;
let asking = new AbortController(); // of the latest question, so that a late reply to an earlier one is never shown

/** Formats a probability, without rounding it to a certainty. */
function percent(fraction) {
  if (fraction > 0.99) return "over 99%";
  if (fraction < 0.01) return "under 1%";
  return `${Math.round(100 * fraction)}%`;
}

/** Calls a route of the service, and throws an error that names the cause if the call fails. */
async function call(route, options) {
  const response = await fetch(route, options).catch(() => {
    throw new Error("The service cannot be reached. Is serve.py still running?");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: `the service replied with ${response.status}` }));
  throw new Error(`${detail[0].toUpperCase()}${detail.slice(1).replace(/\.$/, "")}.`);
}

/** Fills in the result. `kind` is the class that colours it. */
function showResult(kind, headline, { confidence = "", note = "", suggestion = null, others = [] } = {}) {
  element("result").className = kind;
  element("result").hidden = false;
  element("headline").textContent = headline;
  element("confidence").textContent = confidence;
  element("note").textContent = note;
  element("suggestion").textContent = suggestion;
  element("offer").hidden = !suggestion;
  element("others").hidden = others.length === 0;
  const rows = element("others").tBodies[0];
  rows.replaceChildren();
  for (const [answer, probability] of others) {
    const row = rows.insertRow();
    row.insertCell().textContent = answer;
    row.insertCell().textContent = percent(probability);
  }
  element("result").scrollIntoView({ block: "nearest" });
}

/** Shows a reply of /ask. An answer that the model withholds is not shown, not even among the others. */
function showAnswer({ answer, confidence, abstained, top, note, suggestion }) {
  if (abstained) {
    showResult("abstention", "The model abstains", { note, suggestion });
    return;
  }
  showResult(note ? "guess" : "answer", answer, {
    confidence: `${note ? "This is a guess. " : ""}Confidence that it is right: ${percent(confidence)}`,
    note,
    suggestion,
    others: top.slice(1).filter(([, probability]) => probability >= MIN_LISTED_PROBABILITY),
  });
}

/** Gives an <img> a file, or none, and frees the one that it had. */
function setImage(image, file) {
  URL.revokeObjectURL(image.src);
  if (file) image.src = URL.createObjectURL(file);
  else image.removeAttribute("src");
}

/** Shows the attention map or else the plain image. A browser cannot show every format, such as DICOM. */
function showImage() {
  const hasMap = element("attention").hasAttribute("src");
  const showsMap = hasMap && element("show-attention").checked;
  element("attention-switch").classList.toggle("unused", !hasMap);
  element("attention").hidden = !showsMap;
  element("preview").hidden = showsMap || element("preview").naturalWidth === 0;
}

/** Removes the result, which no longer belongs to what the form holds. */
function clearResult() {
  asking.abort();
  element("result").hidden = true;
  setImage(element("attention"), null);
  showImage();
}

async function ask() {
  clearResult();
  if (needsImage && element("image").files.length === 0) {
    showResult("error", "Choose an image first");
    element("image").focus();
    return;
  }
  asking = new AbortController();
  const request = { method: "POST", body: new FormData(element("form")), signal: asking.signal };
  showResult("waiting", "Asking…");
  try {
    const reply = await (await call("ask", request)).json();
    showAnswer(reply);
    if (needsImage && !reply.abstained) await showAttention(request);
  } catch (error) {
    if (!request.signal.aborted) showResult("error", "That did not work", { note: error.message });
  }
}

/** Fetches the attention map. The answer stands even if this fails. */
async function showAttention(request) {
  try {
    setImage(element("attention"), await (await call("attention", request)).blob());
  } catch (error) {
    if (!request.signal.aborted) element("note").append(` Where it looked cannot be shown. ${error.message}`);
  }
}

function imageChosen() {
  const [file] = element("image").files;
  element("image-name").textContent = file ? file.name : "Drop an image here, paste one, or choose a file";
  setImage(element("preview"), file);
  clearResult();
}

/** Takes the first file of a drop or a paste. Text is left to the browser. */
function takeFile(event, { files }) {
  if (files.length === 0) return;
  event.preventDefault();
  if (!needsImage) return;
  const first = new DataTransfer();
  first.items.add(files[0]);
  element("image").files = first.files;
  imageChosen();
  element("question").focus();
}

/** Fits the form to the model: whether it takes an image, and which risks it can guarantee. */
async function describeModel() {
  const model = await (await call("health")).json();
  needsImage = model.needs_image;
  element("image-side").hidden = !needsImage;
  for (const { risk, coverage } of model.risks) {
    element("risk").add(new Option(`${percent(risk)} (answers ${percent(coverage)} of the time)`, risk));
  }
  element("risk").value = model.risks.find(({ coverage }) => coverage >= MIN_DEFAULT_COVERAGE)?.risk ?? "";
  element("risk-meaning").textContent = model.risks.length
    ? "The model keeps to this rate by abstaining. That holds with 90% certainty, on data like its validation split."
    : "This model can guarantee no error rate of 50% or less.";
}

element("form").addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
element("suggestion").addEventListener("click", () => {
  element("question").value = element("suggestion").textContent;
  element("question").focus(); // since the button is about to go
  ask();
});
element("form").addEventListener("input", clearResult);
element("image").addEventListener("change", imageChosen);
element("show-attention").addEventListener("change", showImage);
element("attention").addEventListener("load", showImage); // no sooner, or the page would shrink and lose its place
element("preview").addEventListener("load", showImage);
element("preview").addEventListener("error", showImage);
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => takeFile(event, event.dataTransfer));
document.addEventListener("paste", (event) => takeFile(event, event.clipboardData));
describeModel().catch((error) => showResult("error", "That did not work", { note: error.message }));
