// Forms with an asynchronous submission, and the confirmation dialog.

import { h, scheduleRender } from "./dom.js";

/** The base of a form whose submission is asynchronous and may fail with `errorMessage`. */
export class AsyncForm {
  isSubmitting = false;
  errorMessage = null;

  /** Returns an `onsubmit` handler that awaits `submit(formData)`. */
  createSubmitHandler(submit) {
    return async (event) => {
      event.preventDefault();
      if (this.isSubmitting) return;
      this.isSubmitting = true;
      scheduleRender();
      try {
        await submit(new FormData(event.target));
        this.errorMessage = null;
      } catch (error) {
        this.errorMessage = error.message;
      }
      this.isSubmitting = false;
      scheduleRender();
    };
  }

  renderError() {
    return this.errorMessage && h("p.error-message", { role: "alert" }, this.errorMessage);
  }

  renderSubmitButton(label, className = "primary") {
    return h("button", { class: className, "aria-busy": String(this.isSubmitting) }, label);
  }
}

/** A modal dialog that confirms an action. If the action fails, it stays open with the error. */
export class ConfirmDialog extends AsyncForm {
  #options = null;
  #element = null;

  /**
   * `options` has a `title`, a `confirmLabel`, an optional `buttonClass`, `onConfirm(formData)`,
   * and `renderBody(errorMessage)`, which is called on each render.
   */
  open(options) {
    this.#options = options;
    this.errorMessage = null;
    scheduleRender();
  }

  render() {
    if (!this.#options) return null;
    const { title, renderBody, confirmLabel, buttonClass, onConfirm } = this.#options;
    const closeDialog = () => this.#element.close();
    const onsubmit = this.createSubmitHandler((formData) => onConfirm(formData).then(closeDialog));
    const props = {
      "aria-label": title,
      onclose: () => this.#handleClose(),
      afterRender: (element) => this.#showElement(element),
    };
    const buttons = h(
      ".buttons",
      this.renderSubmitButton(confirmLabel, buttonClass),
      h("button", { type: "button", onclick: closeDialog }, "Go back"),
    );
    const body = renderBody(this.errorMessage);
    const form = h("form", { onsubmit }, h("h2", title), this.renderError(), body, buttons);
    return h("dialog", props, form);
  }

  #showElement(element) {
    if (element === this.#element) return;
    this.#element = element;
    element.showModal();
  }

  #handleClose() {
    this.#options = null;
    scheduleRender();
  }
}
