import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["src/report/html/vendor/", "target/"] },
  js.configs.recommended,
  {
    files: ["src/report/html/*.js"],
    // The page loads the chart library and the script as classic scripts, one after the other.
    languageOptions: { sourceType: "script", globals: { ...globals.browser, uPlot: "readonly" } },
  },
  { files: ["tests/real/*.mjs"], languageOptions: { globals: globals.node } },
];
