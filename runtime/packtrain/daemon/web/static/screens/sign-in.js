import { postJson } from "../api.js";
import { AsyncForm } from "../components/dialog.js";
import { h } from "../components/dom.js";

/** The form that exchanges the API token for a cookie, and then calls `onSuccess`. */
export class SignInForm extends AsyncForm {
  constructor(onSuccess) {
    super();
    this.onSuccess = onSuccess;
  }

  /** Signs in with the `key` of a link. If that fails, the form shows an error. */
  async signInWithLink(key) {
    try {
      await requestCookie(key);
    } catch {
      this.errorMessage = "That link has run out, or is from another daemon.";
    }
  }

  render() {
    const onsubmit = this.createSubmitHandler((formData) =>
      requestCookie(formData.get("token")).then(this.onSuccess),
    );
    const inputProps = {
      name: "token",
      type: "password",
      required: true,
      autocomplete: "current-password",
    };
    return h(
      "form.card.form-card",
      { onsubmit },
      h("h1", "Sign in"),
      h("p", "Paste the daemon’s token."),
      this.renderError(),
      h(
        "label.field",
        h("span.name", "Token"),
        h("input", inputProps),
        h(
          "small",
          "For ",
          h("code", "packtrain serve"),
          " it is ",
          h("code", "PACKTRAIN_TOKEN"),
          ", or else in ",
          h("code", "state.db-token"),
          "; the link that it prints works too. Inside another application, it is the token that ",
          "the application gave the daemon.",
        ),
      ),
      h(".buttons", this.renderSubmitButton("Sign in")),
    );
  }
}

function requestCookie(key) {
  return postJson("sign-in", { key, secure: location.protocol === "https:" });
}
