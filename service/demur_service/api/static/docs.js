// Swagger UI prefills optional form fields with samples such as "string", and sends the empty ones.
// The service would reject or record those values, so fields start empty and empty ones are omitted.

function createEmptyFormPlugin(system) {
  const { getSampleSchema } = system.fn;
  return {
    fn: {
      // Only a form field's sample is requested with `contentType` false.
      getSampleSchema(schema, contentType, ...options) {
        if (contentType !== false) return getSampleSchema(schema, contentType, ...options);
        return [].concat((schema.toJS?.() ?? schema).type).includes("array") ? "[]" : "";
      },
    },
  };
}

function removeEmptyFormFields(request) {
  if (request.body instanceof FormData) {
    for (const name of new Set(request.body.keys())) {
      if (request.body.getAll(name).every((value) => value === "")) request.body.delete(name);
    }
  }
  return request;
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  validatorUrl: null, // The default is an external service.
  plugins: [createEmptyFormPlugin],
  requestInterceptor: removeEmptyFormFields,
});
